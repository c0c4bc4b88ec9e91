"""The server's record of its sites and their open tasks, shared by the job's thread and those that serve calls."""

import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from fedctl import SCORE, Outcome, Task
from fedctl_plugins.network.parcels import ModelParcel, Upload
from fedctl_plugins.network.protocol import Hello, Notice

_MAX_TRANSFERS = 20  # of one task, either way


class Call(Protocol):
    def is_active(self) -> bool: ...
    def cancel(self) -> None: ...


@dataclass(eq=False)
class Assignment:
    """An open task. It is lost at ``deadline``, which is set while its upload must make progress."""

    task: Task
    site: "Site"
    parcel: ModelParcel
    ticket: str = field(default_factory=lambda: secrets.token_hex(16))
    transfers: int = 0
    deadline: float = math.inf
    call: Call | None = None


@dataclass(eq=False)
class Session:
    """One stay of a site. ``farewell`` is what to tell it when ``is_over``."""

    serial: str
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    is_over: bool = False
    farewell: Notice | None = None
    fetch: Call | None = None


@dataclass(eq=False)
class Site:
    """``scores_by`` ends the wait for a site that is busy training, and so cannot score a model."""

    name: str
    index: int
    changed: threading.Condition
    session: Session | None = None
    expected_until: float = math.inf
    scores_by: float = math.inf
    assignments: dict[str, Assignment] = field(default_factory=dict)


@dataclass
class Arrival:
    assignment: Assignment
    upload: Upload


@dataclass
class Joined:
    site: Site
    hello: Hello


@dataclass
class Remark:
    """An event, for the job's thread to emit."""

    event: str
    level: str
    data: dict[str, Any]


class Hub:
    """A site is attending, or expected back, or ``absent``. Only an absent one's tasks are lost.

    What the job's thread must hear of goes into ``news``, and ``wake`` is called.
    """

    def __init__(self, names: Sequence[str], patience: float, upload_bytes: int, wake: Callable[[], None]) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)  # room for uploads, and sites leaving
        self.sites = {name: Site(name, i, threading.Condition(self._lock)) for i, name in enumerate(names)}
        self.absent = frozenset(range(len(names)))
        self.open: dict[int, Assignment] = {}
        self.news: deque[Outcome | Arrival | Joined | Remark] = deque()
        self._patience, self._wake = patience, wake
        self._upload_bytes, self._reserved = upload_bytes, 0
        self._closing: Session | None = None

    def tell(self, news: Outcome | Arrival | Joined | Remark) -> None:
        self.news.append(news)
        self._wake()

    def warn(self, event: str, site: str, message: str) -> None:
        self.tell(Remark(event, "warning", {"client": site, "message": message}))

    def join(self, site: Site, hello: Hello, serial: str) -> Session:
        with self._lock:
            if self._closing is not None:
                site.expected_until = math.inf
                self._changed.notify_all()
                return self._closing
            self._dismiss(site, _dismissal("another process has joined with this site's kit"))
            site.session, site.expected_until = Session(serial), math.inf
            self.tell(Joined(site, hello))
            self.absent -= {site.index}
            return site.session

    def await_end(self, site: Site, session: Session, timeout: float) -> bool:
        with self._lock:
            return site.changed.wait_for(lambda: session.is_over, timeout)

    def leave(self, site: Site, session: Session) -> None:
        with self._lock:
            if site.session is session:
                self._dismiss(site, None)
                site.expected_until = time.monotonic() + self._patience
                self.warn("site_left", site.name, f"disconnected; its tasks wait {self._patience:g} s for it")

    def _dismiss(self, site: Site, farewell: Notice | None) -> None:
        if site.session is not None:
            site.session.is_over, site.session.farewell, site.session = True, farewell, None
            site.changed.notify_all()

    def assign(self, task: Task, site: Site, parcel: ModelParcel) -> None:
        with self._lock:
            assignment = Assignment(task, site, parcel)
            self.open[task.id] = site.assignments[assignment.ticket] = assignment
            if site.index in self.absent:
                self.lose(assignment, f"{site.name} is not connected")
            elif task.name == SCORE:
                site.scores_by = min(site.scores_by, time.monotonic() + self._patience)
                self._excuse_from_scoring(site)
            site.changed.notify_all()

    def _excuse_from_scoring(self, site: Site) -> None:
        if time.monotonic() >= site.scores_by:
            for scoring in [each for each in site.assignments.values() if each.task.name == SCORE]:
                self.lose(scoring, f"{site.name} is still busy with an earlier task")

    def withdraw(self, task: int, interrupt: bool = True) -> bool:
        """Whether the task was still open. Of all that would end a task, only the first gets True."""
        with self._lock:
            if (assignment := self.open.pop(task, None)) is None:
                return False
            del assignment.site.assignments[assignment.ticket]
            if interrupt and assignment.call is not None:
                assignment.call.cancel()
            return True

    def lose(self, assignment: Assignment, reason: str, interrupt: bool = True) -> None:
        with self._lock:
            if self.withdraw(assignment.task.id, interrupt):
                self.tell(Outcome(assignment.task.id, error=f"lost: {reason}", fault="lost"))

    def next_for(self, site: Site, session: Session, call: Call) -> Assignment | None:
        """Wait for the site's first open task, scorings first. None if the call or the session ends first."""
        with self._lock:
            session.fetch = call
            site.changed.notify_all()
            while not session.is_over and session.fetch is call and call.is_active():
                if not site.assignments:
                    site.changed.wait()
                    continue
                first = min(site.assignments.values(), key=lambda each: each.task.name != SCORE)
                if self.claim(site, first.ticket, call):
                    site.scores_by = math.inf
                    return first
            return None

    def claim(self, site: Site, ticket: str, call: Call) -> Assignment | None:
        """Make this call the one that moves a task of the site's, if that is still open."""
        with self._lock:
            if (assignment := site.assignments.get(ticket)) is None:
                return None
            assignment.transfers += 1
            if assignment.transfers > _MAX_TRANSFERS:
                self.lose(assignment, f"{site.name} broke off {_MAX_TRANSFERS} transfers of this task")
                return None
            if assignment.call is not None:
                assignment.call.cancel()
            assignment.call, assignment.deadline = call, math.inf
            return assignment

    def expect_progress(self, assignment: Assignment, call: Call, more_seconds: float = 0) -> None:
        with self._lock:
            if assignment.call is call:
                assignment.deadline = time.monotonic() + self._patience + more_seconds

    def reserve(self, assignment: Assignment, nbytes: int, call: Call) -> bool:
        """Wait for room for an upload; there is always room for one. False if the call ends first."""
        with self._lock:
            if assignment.call is call:
                assignment.deadline = math.inf
            while self._reserved and self._reserved + nbytes > self._upload_bytes and call.is_active():
                self._changed.wait()
            if not call.is_active():
                return False
            self._reserved += nbytes
            self.expect_progress(assignment, call)
            return True

    def release(self, nbytes: int) -> None:
        with self._lock:
            self._reserved -= nbytes
            self._changed.notify_all()

    def nudge(self, site: Site) -> None:
        """One of the site's calls has ended, and its thread may be waiting."""
        with self._lock:
            site.changed.notify_all()
            self._changed.notify_all()

    def deliver(self, assignment: Assignment, upload: Upload, call: Call) -> bool:
        """Not once the site has asked for the task again: it has then forgotten the state that this upload names."""
        with self._lock:
            if delivered := assignment.call is call and self.withdraw(assignment.task.id, interrupt=False):
                self.tell(Arrival(assignment, upload))
            return delivered

    def sweep(self, serials: dict[str, str]) -> None:
        """Act on the deadlines that have passed, and on revoked kits."""
        with self._lock:
            now = time.monotonic()
            for site in self.sites.values():
                if site.session is not None and serials.get(site.name) != site.session.serial:
                    self._dismiss(site, _dismissal("this site's kit has been revoked"))
                    self._give_up(site, "its kit has been revoked")
                elif now >= site.expected_until:
                    self._give_up(site, f"it did not return within {self._patience:g} s")
                self._excuse_from_scoring(site)
            for stalled in [assignment for assignment in self.open.values() if now >= assignment.deadline]:
                self.warn("upload_refused", stalled.site.name, "its upload stalled")
                self.lose(stalled, f"the upload of {stalled.site.name} stalled")

    def _give_up(self, site: Site, reason: str) -> None:
        self.absent, site.expected_until = self.absent | {site.index}, math.inf
        self.warn("site_lost", site.name, f"going on without this site: {reason}")
        for assignment in list(site.assignments.values()):
            self.lose(assignment, f"{site.name} is gone: {reason}")

    def close(self, farewell: Notice | None, linger: float) -> None:
        """End every session. Sites that are expected back get ``linger`` seconds to come and hear the farewell."""
        with self._lock:
            self._closing = Session("", is_over=True, farewell=farewell)
            for task in list(self.open):
                self.withdraw(task)
            for site in self.sites.values():
                self._dismiss(site, farewell)
            self._changed.wait_for(lambda: all(s.expected_until == math.inf for s in self.sites.values()), linger)


def _dismissal(reason: str) -> Notice:
    return Notice(kind="dismissed", problems=[("", reason)])
