"""A site's connection to its server. It joins, and joins again, on a thread of its own."""

import contextlib
import ipaddress
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from pydantic import ValidationError

from fedctl import JobError, Problem, SpecError
from fedctl_plugins.network import protocol
from fedctl_plugins.network.agreement import option_in
from fedctl_plugins.network.kits import SERVER_NAME, Kit
from fedctl_plugins.network.parcels import ReplyParcel
from fedctl_plugins.network.protocol import Briefing, Hello, Notice, Request, explain
from fedctl_plugins.network.wire import chunks_of

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_OBJECTION_SECONDS = 10


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return (ip := ipaddress.ip_address(host)).is_loopback or ip.is_unspecified
    except ValueError:
        return host == "localhost"


def open_channel(kit: Kit, address: str, liveness_timeout: float) -> Any:
    options = [
        *protocol.channel_options(liveness_timeout),
        ("grpc.ssl_target_name_override", SERVER_NAME),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", int(_LONGEST_PAUSE * 1000)),
        ("grpc.enable_http_proxy", int(not is_loopback(address))),
        ("grpc.enable_retries", 0),
    ]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(kit.authority, kit.key, kit.certificate), options)


class Link:
    """``fetch`` and ``upload`` raise grpc.RpcError when the connection fails, and may then be repeated.

    ``hello`` gives the site's greeting, from the server's briefing once that is known. It raises SpecError if the
    site will not accept that briefing.
    """

    def __init__(
        self,
        kit: Kit,
        address: str,
        liveness_timeout: float,
        hello: Callable[[Briefing | None], Hello],
        patience: float,
        say: Callable[[str], None],
    ) -> None:
        self._address, self._hello, self._patience, self._say = address, hello, patience, say
        self._channel = channel = open_channel(kit, address, liveness_timeout)
        self._pulse_seconds = protocol.pulse_seconds(liveness_timeout)
        self._name = kit.name
        self._briefing: Briefing | None = None
        self._attend, self._upload = (channel.stream_stream(f"/{protocol.SERVICE}/{m}") for m in ("Attend", "Upload"))
        self._fetch = channel.unary_stream(f"/{protocol.SERVICE}/Fetch")
        self._changed = threading.Condition()
        self._session: str | None = None
        self.ended = threading.Event()
        self.failure: Exception | None = None

    def stay(self, on_end: Callable[[], None]) -> None:
        """Returns when the job has ended for this site. Unless it completed, ``failure`` then says why."""
        try:
            self._stay()
        except Exception as error:
            self.failure = error
        self.close()
        on_end()

    def _stay(self) -> None:
        alone_since, pause, has_joined, has_said = time.monotonic(), _FIRST_PAUSE, False, False
        while not self.ended.is_set():
            reason, heard = "it has stopped", self._briefing
            try:
                for notice in self._notices():
                    if notice.kind == "briefed":
                        self._briefing = notice.briefing
                    elif notice.kind == "joined":
                        if heard is None:
                            raise JobError("the server let this site in without saying which job it runs")
                        self._say(f"joined the job at {self._address}")
                        self._set_session(notice.session)
                    else:
                        return _conclude(notice)
            except grpc.RpcError as error:
                reason = str(error.details())
                if "CERTIFICATE_VERIFY_FAILED" in reason and not has_joined:
                    raise SpecError(f"the server at {self._address} is not of the job that this kit is for") from None
            if self._session is not None:
                alone_since, pause, has_joined, has_said = time.monotonic(), _FIRST_PAUSE, True, False
                self._set_session(None)
            if self._briefing != heard:
                continue
            if time.monotonic() - alone_since >= self._patience:
                raise JobError(f"gave up on the server at {self._address} after {self._patience:g} s: {reason}")
            if not has_said and not self.ended.is_set():
                self._say(f"waiting for the server at {self._address}: {reason}")
            self.ended.wait(pause)
            pause, has_said = min(2 * pause, _LONGEST_PAUSE), True

    def _notices(self) -> Iterator[Notice]:
        greeting, over = self._greeting(), threading.Event()

        def messages() -> Iterator[bytes]:
            yield greeting
            while not over.wait(self._pulse_seconds):
                yield protocol.PULSE

        try:
            yield from (_notice_in(message) for message in self._attend(messages()) if message != protocol.PULSE)
        finally:
            over.set()

    def _greeting(self) -> bytes:
        try:
            return self._hello(self._briefing).encode()
        except SpecError as refusal:
            options = list(dict.fromkeys(option_in(problem.path)[:200] for problem in refusal.errors))[:20]
            objection = Hello(protocol=protocol.VERSION, site=self._name, objections=options)
            with contextlib.suppress(grpc.RpcError):  # the site stops whatever the server answers
                next(self._attend(iter([objection.encode()]), timeout=_OBJECTION_SECONDS), None)
            raise

    def _set_session(self, session: str | None) -> None:
        with self._changed:
            self._session = session
            self._changed.notify_all()

    def session(self, after_failure: bool = False) -> str | None:
        """Wait until the site is joined. None once the job has ended."""
        if after_failure:
            self.ended.wait(_FIRST_PAUSE)
        with self._changed:
            self._changed.wait_for(lambda: self._session or self.ended.is_set())
            return None if self.ended.is_set() else self._session

    def fetch(self, session: str, request: Request) -> Any:
        """The task's messages, with a ``cancel``."""
        return self._fetch(request.encode(), metadata=[(protocol.SESSION, session)])

    def upload(self, session: str, ticket: str, reply: ReplyParcel) -> str:
        """Returns the server's verdict."""
        go: queue.SimpleQueue[bool] = queue.SimpleQueue()

        def messages() -> Iterator[bytes]:
            yield reply.header.encode()
            if reply.nbytes <= protocol.SMALL_BYTES or go.get():
                yield from chunks_of(reply.tensors)

        try:
            for word in self._upload(messages(), metadata=[(protocol.SESSION, session), (protocol.TICKET, ticket)]):
                if word != protocol.GO:
                    return str(word[:1000].decode(errors="replace"))
                go.put(True)
            raise EOFError
        finally:
            go.put(False)

    def close(self) -> None:
        self.ended.set()
        self._set_session(None)
        self._channel.close()


def _notice_in(message: bytes) -> Notice:
    try:
        return Notice.model_validate_json(message)
    except ValidationError as error:
        raise JobError(f"the server sent a malformed notice: {explain(error)}") from None


def _conclude(notice: Notice) -> None:
    problems = [Problem(*problem) for problem in notice.problems]
    if notice.kind == "refused":
        raise SpecError(problems)
    if notice.kind == "dismissed":
        raise JobError("; ".join(map(str, problems)))
