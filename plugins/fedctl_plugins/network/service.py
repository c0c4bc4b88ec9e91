"""The server's answers to a site's three calls. Each learns who is calling before it reads anything."""

import contextlib
import functools
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from cryptography import x509
from pydantic import ValidationError

from fedctl import Problem
from fedctl_plugins.network import protocol
from fedctl_plugins.network.hub import Assignment, Hub, Session, Site
from fedctl_plugins.network.kits import Admissions, name_in, serial_of
from fedctl_plugins.network.parcels import Upload
from fedctl_plugins.network.protocol import Briefing, Greeting, Hello, Notice, Request, TaskHeader, explain
from fedctl_plugins.network.wire import CHUNK_BYTES

_SLOWEST_LINK = 4000  # bytes a second
_CALLS_PER_KIT = 16  # over all its connections, dead ones that are yet to be noticed included


@dataclass
class Service:
    """``briefing`` gives what a site must run, and ``header`` a task's header."""

    hub: Hub
    admissions: Admissions
    briefing: Callable[[str], Briefing]
    header: Callable[[Assignment], TaskHeader]
    max_extra_bytes: int

    def __post_init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self._lock = threading.RLock()

    def _identify(self, call: Any) -> tuple[str, str]:
        """The caller's name and serial number. Each call holds a thread, so one kit gets only so many."""
        name, serial = _identity(call.auth_context()["x509_pem_cert"][0])

        def count(change: int) -> int:
            with self._lock:
                self._calls[serial] += change
                return self._calls[serial]

        calls = count(+1)
        if not call.add_callback(lambda: count(-1)):
            count(-1)
        if calls > _CALLS_PER_KIT:
            _abort(call, grpc.StatusCode.RESOURCE_EXHAUSTED, f"the limit is {_CALLS_PER_KIT} calls at once for a kit")
        return name, serial

    def attend(self, pulse_seconds: float, messages: Iterator[bytes], call: Any) -> Iterator[bytes]:
        name, serial = self._identify(call)
        self.admissions.refresh()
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
        if verdict.briefing != (briefing := self.briefing(name)).key:
            yield Notice(kind="briefed", briefing=briefing).encode()
            return
        site = self.hub.sites[name]
        session = self.hub.join(site, verdict, serial)
        if not call.add_callback(lambda: self.hub.leave(site, session)):
            self.hub.leave(site, session)
        if not session.is_over:
            yield Notice(kind="joined", session=session.key).encode()
            threading.Thread(target=_drain, args=[messages], name="fedctl-pulses", daemon=True).start()
        while not self.hub.await_end(site, session, pulse_seconds):
            yield protocol.PULSE
        if session.farewell:
            yield session.farewell.encode()

    def _judge(self, name: str, message: bytes) -> Hello | list[Problem]:
        try:
            if (version := Greeting.model_validate_json(message).protocol) != protocol.VERSION:
                return [Problem("", f"the site speaks protocol {version}, and the server {protocol.VERSION}")]
            hello = Hello.model_validate_json(message)
        except ValidationError as error:
            return [Problem("", f"the site's greeting is malformed: {explain(error)}")]
        if hello.site != name:
            return [Problem("", f"the site calls itself {hello.site[:80]!r}, but its certificate is that of {name!r}")]
        reason = "the site's own differs from the server's, or from what it began this run with; its log says how"
        return [Problem(path, reason) for path in hello.objections] or hello

    def _caller(self, call: Any) -> tuple[Site, Session]:
        name, serial = self._identify(call)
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
            yield from assignment.parcel.messages(self.header(assignment), request)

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
        delivered, reserved = False, 0
        try:
            self.hub.expect_progress(assignment, call)
            if (header := next(messages, None)) is None:
                raise EOFError
            upload = Upload(header, assignment.parcel, self.max_extra_bytes)
            if not self.hub.reserve(assignment, upload.nbytes, call):
                raise EOFError
            reserved = upload.nbytes
            if upload.nbytes > protocol.SMALL_BYTES:
                yield protocol.GO
            upload.receive(self._watched(assignment, messages, call, upload.nbytes))
            delivered = self.hub.deliver(assignment, upload, call)
        finally:
            if not delivered:
                self.hub.release(reserved)
                self.hub.expect_progress(assignment, call)
        return delivered

    def _watched(self, assignment: Assignment, messages: Iterator[bytes], call: Any, nbytes: int) -> Iterator[bytes]:
        """The chunks of an upload of ``nbytes``. Each is seen only when whole, so it gets the time of a slow link."""
        while True:
            self.hub.expect_progress(assignment, call, max(0, min(nbytes, CHUNK_BYTES)) / _SLOWEST_LINK)
            if (message := next(messages, None)) is None:
                return
            nbytes -= len(message)
            yield message


def _drain(messages: Iterator[bytes]) -> None:
    with contextlib.suppress(grpc.RpcError):
        deque(messages, maxlen=0)


@functools.lru_cache(maxsize=1024)
def _identity(pem: bytes) -> tuple[str, str]:
    """TLS has already checked the certificate against the job's authority."""
    certificate = x509.load_pem_x509_certificate(pem)
    return name_in(certificate), serial_of(certificate)


def _abort(call: Any, code: Any, details: str) -> NoReturn:
    call.abort(code, details)
    raise AssertionError("abort always raises")
