"""What a site and its server say to each other. A site makes every call, and there are three.

``Attend`` lasts as long as the site is there: a ``Hello``, answered by a ``Notice`` at once and another at the end.
``Fetch`` waits for the site's first open task, and gives the same one again until it is answered.
``Upload`` answers it. A task's ticket is good for one answer, so either call can be repeated safely. Unless the answer
is small, the site sends only its header until the server, having found room, says ``GO``. Its last word is a verdict.
A task or an answer is a JSON header, followed by the bytes of the tensors that it lists.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

VERSION = 1
SERVICE = "fedctl.Sites"
SESSION, TICKET = "fedctl-session", "fedctl-ticket"  # keys of a call's metadata
GO = b"go"
SMALL_BYTES = 1 << 16
MAX_MESSAGE_BYTES = 4 << 20
MAX_TEXT = 1 << 16
LEVELS = ("debug", "info", "warning", "error")

Text = Annotated[str, Field(max_length=MAX_TEXT)]
StateToken = Annotated[str, Field(pattern=r"^[0-9]{1,12}-[0-9a-f]{16}$")]
Size = Annotated[int, Field(ge=0, lt=2**62)]


class Message(BaseModel):
    model_config = ConfigDict(strict=True)

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class Greeting(Message):
    """The part of a ``Hello`` that no version of the protocol may change."""

    protocol: int


class Hello(Greeting):
    """``job`` is the site's side of the comparison. ``scores`` says that it has test data.

    ``job_seed`` is the server's, as the site last heard it. The site's own is never sent.
    """

    site: Text
    job_seed: int | None
    job: dict[str, Any]
    examples: Size | None
    epochs: NonNegativeInt | None
    delta_updates: bool
    scores: bool


class Notice(Message):
    """After "seed" a site greets again, and after "joined" it calls with ``session``. After any other, it stops."""

    kind: Literal["seed", "joined", "refused", "dismissed", "completed"]
    job_seed: int = 0
    session: str = ""
    problems: list[tuple[str, str]] = []


class Request(Message):
    """``fixed`` is the digest of the frozen tensors that the site already has."""

    fixed: Text | None


class Item(Message):
    """A tensor that follows the header or, with ``fixed``, that flat buffer of the task's frozen tensors."""

    dtype: Text
    shape: Annotated[list[Size], Field(max_length=64)]
    fixed: NonNegativeInt | None = None


class TaskHeader(Message):
    """Followed by the model's flat buffers, its frozen ones if ``sends_fixed``, and ``items``.

    ``state`` names the site's state to start from, and no resume of ``run`` can need one older than ``oldest_state``.
    """

    ticket: str
    name: str
    seed: int
    job_seed: int
    delay: float
    run: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    state: StateToken | None
    oldest_state: StateToken | None
    layout: list[list[Any]] | None
    fixed: str | None
    sends_fixed: bool
    items: dict[str, Item]


class ReplyHeader(Message):
    """Followed by flat buffers in the layout of the task's model, if ``flats`` says what they hold, and ``items``."""

    error: Text | None = None
    state: StateToken | None = None
    notes: Annotated[list[tuple[Literal["debug", "info", "warning", "error"], Text]], Field(max_length=1000)] = []
    flats: Literal["FULL", "DIFF"] | None = None
    items: dict[str, Item] = {}


def explain(error: BaseException) -> str:
    """In one short line, and without the input that pydantic would quote."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))[:80]}: {first['msg']}".removeprefix(": ")
    return (str(error) if isinstance(error, ValueError) else repr(error))[:300]


def channel_options(liveness_timeout: float) -> list[tuple[str, Any]]:
    """For both ends. gRPC's own threads answer the pings, so a trainer that never lets go of the GIL is still alive."""
    half = max(1, int(liveness_timeout * 500))
    return [
        ("grpc.keepalive_time_ms", half),
        ("grpc.keepalive_timeout_ms", half),
        ("grpc.http2.ping_timeout_ms", 2 * half),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]
