"""The gRPC server. Each call runs on a thread of its own, and learns who is calling before it reads anything."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from cryptography import x509
from pydantic import ValidationError

from fedctl import JobError, Problem
from fedctl_plugins.network import protocol
from fedctl_plugins.network.agreement import disagreements
from fedctl_plugins.network.hub import Assignment, Hub, Session, Site
from fedctl_plugins.network.kits import Admissions, Kit, name_in, serial_of
from fedctl_plugins.network.parcels import Upload
from fedctl_plugins.network.protocol import Greeting, Hello, Notice, Request, TaskHeader, explain

_CALLS_PER_SITE = 4
_FAREWELL_SECONDS = 3.0
_WINDOW_BYTES = 16 << 20


@dataclass
class Service:
    """``terms`` gives what a site must run, and ``header`` a task's header for a site with some frozen tensors."""

    hub: Hub
    admissions: Admissions
    terms: Callable[[str], dict[str, Any]]
    header: Callable[[Assignment, str | None], TaskHeader]
    max_extra_bytes: int
    job_seed: int

    def attend(self, messages: Iterator[bytes], call: Any) -> Iterator[bytes]:
        self.admissions.refresh()
        name, serial = _identity(call)
        if self.admissions.serials.get(name) != serial:
            verdict: Hello | list[Problem] = [Problem("", "this site's kit has been revoked")]
        elif name not in self.hub.sites:
            verdict = [Problem("clients", f"the server's job has no client {name!r}")]
        else:
            verdict = self._judge(name, next(messages, b""))
        if not isinstance(verdict, Hello):
            self.hub.warn("site_refused", name, f"refused: {'; '.join(map(str, verdict))}")
            yield Notice(kind="refused", problems=[(path, message) for path, message in verdict]).encode()
            return
        if verdict.job_seed != self.job_seed:
            yield Notice(kind="seed", job_seed=self.job_seed).encode()
            return
        site = self.hub.sites[name]
        session = self.hub.join(site, verdict, serial)
        if not call.add_callback(lambda: self.hub.leave(site, session)):
            self.hub.leave(site, session)
        if not session.is_over:
            yield Notice(kind="joined", session=session.key).encode()
        if farewell := self.hub.attend(site, session):
            yield farewell.encode()

    def _judge(self, name: str, message: bytes) -> Hello | list[Problem]:
        try:
            if (version := Greeting.model_validate_json(message).protocol) != protocol.VERSION:
                return [Problem("", f"the site speaks protocol {version}, and the server {protocol.VERSION}")]
            hello = Hello.model_validate_json(message)
        except ValidationError as error:
            return [Problem("", f"the site's greeting is malformed: {explain(error)}")]
        if hello.site != name:
            return [Problem("", f"the site calls itself {hello.site[:80]!r}, but its certificate is that of {name!r}")]
        return disagreements(self.terms(name), hello.job)[:20] or hello

    def _caller(self, call: Any) -> tuple[Site, Session]:
        name, serial = _identity(call)
        site = self.hub.sites.get(name)
        session = site.session if site and self.admissions.serials.get(name) == serial else None
        if site is None or session is None or session.key != dict(call.invocation_metadata()).get(protocol.SESSION):
            _abort(call, grpc.StatusCode.PERMISSION_DENIED, "this site has not joined")
        call.add_callback(lambda: self.hub.nudge(site))
        return site, session

    def fetch(self, messages: Iterator[bytes], call: Any) -> Iterator[bytes]:
        site, session = self._caller(call)
        try:
            request = Request.model_validate_json(next(messages, b""))
        except ValidationError as error:
            _abort(call, grpc.StatusCode.INVALID_ARGUMENT, explain(error))
        if assignment := self.hub.next_for(site, session, call):
            yield from assignment.parcel.messages(self.header(assignment, request.fixed))

    def upload(self, messages: Iterator[bytes], call: Any) -> Iterator[bytes]:
        """Whatever the verdict, the site is done with the task. It tries again only if there is none."""
        site, _ = self._caller(call)
        assignment = self.hub.claim(site, dict(call.invocation_metadata()).get(protocol.TICKET, ""), call)
        try:
            delivered = assignment is not None and (yield from self._receive(assignment, messages, call))
        except (EOFError, grpc.RpcError):
            _abort(call, grpc.StatusCode.ABORTED, "the upload broke off")
        except (ValueError, RuntimeError, MemoryError) as error:
            assert assignment is not None
            self.hub.warn("upload_refused", site.name, f"its reply was refused: {explain(error)}")
            self.hub.lose(assignment, f"the reply of {site.name} was refused: {explain(error)}", interrupt=False)
            yield f"refused: {explain(error)}".encode()
        else:
            yield b"delivered" if delivered else b"not wanted"

    def _receive(self, assignment: Assignment, messages: Iterator[bytes], call: Any) -> Generator[bytes, None, bool]:
        chunks, delivered, reserved = self._watched(assignment, messages, call), False, 0
        try:
            if (header := next(chunks, None)) is None:
                raise EOFError
            upload = Upload(header, assignment.parcel, self.max_extra_bytes)
            if not self.hub.reserve(assignment, upload.nbytes, call):
                raise EOFError
            reserved = upload.nbytes
            if upload.nbytes > protocol.SMALL_BYTES:
                yield protocol.GO
            upload.receive(chunks)
            delivered = self.hub.deliver(assignment, upload, call)
        finally:
            if not delivered:
                self.hub.release(reserved)
                self.hub.expect_progress(assignment, call)
        return delivered

    def _watched(self, assignment: Assignment, messages: Iterator[bytes], call: Any) -> Iterator[bytes]:
        while True:
            self.hub.expect_progress(assignment, call)
            if (message := next(messages, None)) is None:
                return
            yield message


def _identity(call: Any) -> tuple[str, str]:
    """TLS has already checked the certificate against the job's authority."""
    certificate = x509.load_pem_x509_certificate(call.auth_context()["x509_pem_cert"][0])
    return name_in(certificate), serial_of(certificate)


def _abort(call: Any, code: Any, details: str) -> NoReturn:
    call.abort(code, details)
    raise AssertionError("abort always raises")


class Server:
    def __init__(self, service: Service, kit: Kit, address: str, liveness_timeout: float) -> None:
        self._hub = service.hub
        self._threads = ThreadPoolExecutor(_CALLS_PER_SITE * (len(service.hub.sites) + 2), "fedctl-site")
        handlers = {
            "Attend": grpc.stream_stream_rpc_method_handler(service.attend),
            "Fetch": grpc.stream_stream_rpc_method_handler(service.fetch),
            "Upload": grpc.stream_stream_rpc_method_handler(service.upload),
        }
        options = [
            *protocol.channel_options(liveness_timeout),
            ("grpc.max_receive_message_length", protocol.MAX_MESSAGE_BYTES),
            ("grpc.max_concurrent_streams", _CALLS_PER_SITE),
            # A fixed window, where gRPC would let a site fill hundreds of MB ahead of the reader.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
            ("grpc.so_reuseport", 0),  # or two jobs on one port would each get some of the sites
        ]
        self._server = grpc.server(
            self._threads, [grpc.method_handlers_generic_handler(protocol.SERVICE, handlers)], options=options
        )
        credentials = grpc.ssl_server_credentials([(kit.key, kit.certificate)], kit.authority, require_client_auth=True)
        self.port = 0
        with contextlib.suppress(RuntimeError):
            self.port = self._server.add_secure_port(address, credentials)
        if not self.port:
            raise JobError(f"cannot listen on {address}: it is in use, or not an address of this machine")
        self._server.start()

    def stop(self, farewell: Notice | None) -> None:
        """Without a farewell, the sites wait for the server to come back."""
        self._hub.close(farewell, _FAREWELL_SECONDS if farewell else 0)
        self._server.stop(_FAREWELL_SECONDS).wait()
        self._threads.shutdown()
