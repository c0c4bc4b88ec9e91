"""What a site and its server say to each other. A site makes every call, and there are three.

``Attend`` lasts as long as the site is there: a ``Hello``, answered by a ``Notice`` at once and another at the end.
In between, each end sends a ``PULSE`` now and then.
``Fetch`` waits for the site's first open task, and gives the same one again until it is answered.
``Upload`` answers it. A task's ticket is good for one answer, so either call can be repeated safely. Unless the answer
is small, the site sends only its header until the server, having found room, says ``GO``. Its last word is a verdict.
A task or an answer is a JSON header, followed by the bytes of the tensors that it lists.
"""

import threading
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from fedctl import EDITION

VERSION = 2
SERVICE = "fedctl.Sites"
SESSION, TICKET = "fedctl-session", "fedctl-ticket"  # keys of a call's metadata
GO, PULSE = b"go", b""
_WINDOW_BYTES = 16 << 20
SMALL_BYTES = 1 << 16
MAX_JSON_BYTES = 16 << 20  # of any one message, and of the values that travel beside a model
MAX_TENSORS = 100_000  # beside a model
MAX_TEXT = 1 << 16

Text = Annotated[str, Field(max_length=MAX_TEXT)]
StateToken = Annotated[str, Field(pattern=r"^[0-9]{1,12}-[0-9a-f]{16}$")]
Key = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
RunId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Size = Annotated[int, Field(ge=0, lt=2**62)]


class Message(BaseModel):
    model_config = ConfigDict(strict=True)

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class Greeting(Message):
    """The part of a ``Hello`` that no version of the protocol may change."""

    protocol: int


class Briefing(Message):
    """What the server tells a site before it lets it in. ``terms`` is the server's side of the comparison.

    ``examples`` is how many the site had when it last joined this run, if only the server can know that.
    """

    key: Key
    run: RunId
    seed: NonNegativeInt
    edition: Annotated[int, Field(ge=1, le=EDITION)]
    terms: dict[str, Any]
    examples: Size | None


class Hello(Greeting):
    """``briefing`` is the key of the one that the site has accepted, and ``scores`` says that it has test data.

    A site that will not accept it names the options at fault in ``objections``. It never sends an option's value.
    """

    site: Text
    briefing: Key | None = None
    objections: Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=20)] = []
    examples: Size | None = None
    delta_updates: bool = False
    scores: bool = False


class Notice(Message):
    """After "briefed" a site greets again, and after "joined" it calls with ``session``. After any other, it stops."""

    kind: Literal["briefed", "joined", "refused", "dismissed", "completed"]
    briefing: Briefing | None = None
    session: Key | None = None
    problems: list[tuple[str, str]] = []


class Request(Message):
    """The digests of the layout and the frozen tensors that the site already has."""

    layout: Text | None = None
    fixed: Text | None = None


class Item(Message):
    """A tensor that follows the header or, with ``fixed``, that flat buffer of the task's frozen tensors."""

    dtype: Text
    shape: Annotated[list[Size], Field(max_length=64)]
    fixed: NonNegativeInt | None = None


Items = Annotated[dict[str, Item], Field(max_length=MAX_TENSORS)]


class TaskHeader(Message):
    """Followed by the model's layout as a message, its flat buffers, its frozen ones, and ``items``.

    ``layout`` and ``fixed`` are digests, and what the site's request had the same digest for is left out.
    ``state`` names the site's state to start from, and no resume of ``run`` can need one older than ``oldest_state``.
    """

    ticket: Key
    name: Text
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    job_seed: NonNegativeInt
    delay: Annotated[float, Field(ge=0, le=threading.TIMEOUT_MAX)]
    run: RunId
    state: StateToken | None
    oldest_state: StateToken | None
    layout: Text | None
    fixed: Text | None
    items: Items


class ReplyHeader(Message):
    """Followed by flat buffers in the layout of the task's model, if ``flats`` says what they hold, and ``items``."""

    error: Text | None = None
    state: StateToken | None = None
    flats: Literal["FULL", "DIFF"] | None = None
    items: Items = {}


def check_json_size(what: str, nbytes: int) -> None:
    if nbytes > MAX_JSON_BYTES:
        raise ValueError(f"{what} {nbytes:,} bytes as JSON, and the limit is {MAX_JSON_BYTES >> 20} MB")


def explain(error: BaseException) -> str:
    """In one short line, and without the input that pydantic would quote."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))[:80]}: {first['msg']}".removeprefix(": ")
    if isinstance(error, LookupError | TypeError | AttributeError):
        return f"it is malformed: {error!r}"[:300]
    return (str(error) if isinstance(error, ValueError) else repr(error))[:300]


def pulse_seconds(liveness_timeout: float) -> float:
    """On a slow link a ping can queue for minutes behind a model. An end that hears pulses sends no pings."""
    return liveness_timeout / 5


def channel_options(liveness_timeout: float) -> list[tuple[str, Any]]:
    """For both ends. gRPC's own threads answer the pings, so a trainer that never lets go of the GIL is still alive."""
    timeout_ms = int(liveness_timeout * 1000)
    return [
        ("grpc.max_receive_message_length", MAX_JSON_BYTES),
        ("grpc.compression_enabled_algorithms_bitset", 1),  # none, so that no message inflates past that limit
        # A fixed window. gRPC's own lets hundreds of MB run ahead of the reader, and is tuned with more pings.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
        ("grpc.keepalive_time_ms", timeout_ms // 2),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]
