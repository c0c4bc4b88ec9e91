"""The ``network`` executor: the job's thread's side of the server."""

from __future__ import annotations

import contextlib
import json
import math
import queue
import secrets
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat

from fedctl import (
    ClientCount,
    Executor,
    ExecutorContext,
    JobError,
    LocalExecutor,
    Outcome,
    Plan,
    Problem,
    Setup,
    SpecError,
    Task,
    Workload,
    has_local_tensors,
    write_atomically,
)
from fedctl_plugins.network import wire
from fedctl_plugins.network.agreement import options_of, terms_of
from fedctl_plugins.network.extra import require_extra
from fedctl_plugins.network.hub import Arrival, Assignment, Hub, Joined, Remark
from fedctl_plugins.network.own_tasks import start_for_server
from fedctl_plugins.network.parcels import ModelParcel
from fedctl_plugins.network.protocol import Briefing, Notice, TaskHeader, check_json_size, explain

if TYPE_CHECKING:
    from fedctl_plugins.network.server import Server

_MAX_SITES = 10_000
_SWEEP_SECONDS = 0.25
_MB = 1 << 20


def _host_and_port(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"should be HOST:PORT, such as 0.0.0.0:8002, but is {address!r}")
    return address


class NetworkExecutor(Executor):
    """Runs tasks at real sites, which dial in over gRPC with mutual TLS.

    Args:
        address: Where the server listens. In a site's copy of the job, where it dials.
        kit: The server's kit, as `fedctl provision` wrote it.
        min_sites: Start once this many sites have joined; by default, all. The others may join later.
        join_timeout: Fail if too few sites have joined after this many seconds, or if none is left for this long.
        reconnect_timeout: How many seconds a site's tasks wait for it to come back, before they are lost.
        liveness_timeout: A connection is dead if a ping goes unanswered for this many seconds. Training delays none.
        upload_buffer_mb: Memory for uploads that the workflow has yet to take. One is let in whatever its size.
        max_extras_mb: The most that a reply may hold beside the model; by default, 64 MB and four times the model.
        simulate: Apply `clients.reply_delay`, `dropout` and `offline`, in real time.
        share_data: For a rehearsal: every site holds one common dataset, and takes its share as in a simulation.
        workers: The server's own processes, which build models and score them. 0 does that in the caller.
    """

    opens_connections = True
    wall_clock = True

    def __init__(
        self,
        address: Annotated[str, AfterValidator(_host_and_port)] = "127.0.0.1:8002",
        kit: Path = Path("kits/server"),
        min_sites: ClientCount | None = None,
        join_timeout: PositiveFloat = 300.0,
        reconnect_timeout: PositiveFloat = 20.0,
        liveness_timeout: Annotated[float, Field(ge=0.1, le=86400)] = 10.0,
        upload_buffer_mb: PositiveFloat = 512.0,
        max_extras_mb: PositiveFloat | Literal["auto"] = "auto",
        simulate: bool = False,
        workers: NonNegativeInt = 1,
        share_data: bool = False,
    ) -> None:
        self.workers = workers
        self.share_data = share_data
        self.address, self.liveness_timeout, self.simulates_clients = address, liveness_timeout, simulate
        self._kit, self._min_sites = kit, min_sites
        self._join_timeout, self._reconnect_timeout = join_timeout, reconnect_timeout
        self._upload_buffer_mb, self._max_extras_mb = upload_buffer_mb, max_extras_mb
        self._local = LocalExecutor(workers)
        self._woken: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a signal handler, as an Event is not
        self._server: Server | None = None
        self._resumable, self._confidential = True, False
        self._oldest_states: Mapping[int, bytes] = {}
        self._own_tasks: set[int] = set()
        self._parcel: ModelParcel | None = None  # the last one, which a send's other tasks share
        self._digest: tuple[int | None, str | None] = None, None  # of the frozen tensors, and their version
        self._taken_bytes = 0
        self._next_sweep, self._idle_since = 0.0, math.inf

    def check_job(self, plan: Plan) -> Iterator[Problem]:
        self._resumable, self._confidential = plan.workflow.resumable, plan.workflow.confidential
        workload = plan.workload
        if len(workload.names) > _MAX_SITES:
            yield Problem("clients", f"has {len(workload.names)} clients, and the limit for real sites is {_MAX_SITES}")
        unset = (
            option
            for source in _data_at_sites(workload)
            for option in getattr(source.loader.target, "required_at_sites", ())
            if options_of(source.loader).get(option) is None
        )
        for option in dict.fromkeys(unset):
            yield Problem(
                f"data.{option}",
                "real sites need this to be given, or each would work out its own; a simulation's job.json holds it",
            )

    def start(self, context: ExecutorContext) -> Setup:
        require_extra()
        from fedctl_plugins.network.kits import Admissions, Kit
        from fedctl_plugins.network.server import Server
        from fedctl_plugins.network.service import Service

        workload, self._context = context.workload, context
        try:
            kit = Kit(workload.code.base / self._kit, for_server=True)
            self._admissions = Admissions(kit.folder)
        except SpecError as error:
            raise SpecError([Problem("executor.kit", str(error))]) from None
        setup = start_for_server(self._local, context)
        self.allocator, self.parallelism = self._local.allocator, len(workload.names)
        self._filters = [component.build() for component in workload.filters]
        self._run = _run_id(context.path)
        self._examples, self._has_data = np.zeros(len(workload.names), dtype=np.int64), False
        # Late sites are added to this list and to the array, which the engine goes on reading.
        self._scorers: list[int] = []
        self._hub = Hub(workload.names, self._reconnect_timeout, int(self._upload_buffer_mb * _MB), self.wake)
        layout = setup.params.layout
        whole = layout.nbytes + sum(flat.nbytes for flat in setup.params.fixed_flats)
        max_extras = 64 * _MB + 4 * whole if self._max_extras_mb == "auto" else int(self._max_extras_mb * _MB)
        self._layout, self._briefing_key = layout, secrets.token_hex(16)
        self._earlier_examples = _examples_at_joining(context.path) if workload.edition == 1 else {}
        self._check_briefings()
        service = Service(self._hub, self._admissions, self._briefing, self._header, max_extras)
        self._server = Server(service, kit, self.address, self.liveness_timeout)
        address, needed = f"{self.address.rpartition(':')[0]}:{self._server.port}", self._min_sites or self.parallelism
        context.emit("server_listening", address=address, message=f"waiting on {address} for {needed} sites")
        self._await_sites(needed)
        test_chunks, notes = setup.test_chunks, setup.notes
        if test_chunks and has_local_tensors(setup.params) and workload.edition > 1:
            test_chunks = []  # only the sites have the layers that they trained
            if not self._scorers:
                notes.append(("warning", "with local_keys only the sites can score, and none has test data"))
        if not self.share_data and any(source.partition for source in _data_at_sites(workload)):
            notes.append(("warning", "data.partition is not applied: each site trains on all of its own data"))
        return Setup(
            setup.params,
            self._examples if self._has_data else None,
            test_chunks,
            [] if test_chunks else self._scorers,
            data_fingerprint=setup.data_fingerprint if test_chunks else None,
            notes=notes,
        )

    def _briefing(self, site: str) -> Briefing:
        workload = self._context.workload
        return Briefing(
            key=self._briefing_key,
            run=self._run,
            seed=workload.seed,
            edition=workload.edition,
            terms=terms_of(workload, site, self._layout, self.share_data),
            examples=self._earlier_examples.get(site),
        )

    def _check_briefings(self) -> None:
        workload = self._context.workload
        for site in {workload.names[0], *workload.config}:
            try:
                size = len(self._briefing(site).encode())
                check_json_size("the options of a site's model, data, trainer and filters take", size)
            except ValueError as error:
                raise SpecError(str(error)) from None

    def _await_sites(self, needed: int) -> None:
        deadline = time.monotonic() + self._join_timeout
        while (present := self.parallelism - len(self._hub.absent)) < needed or self._hub.news:
            self._context.check_cancelled()
            if present < needed and time.monotonic() > deadline:
                raise JobError(f"{present} of the {needed} sites needed joined in {self._timed_out()}")
            self._collect(_SWEEP_SECONDS)
        if self._has_data and not self._hub.absent and not self._examples.any():
            raise JobError("no client has any training data")

    def _timed_out(self) -> str:
        missing = [self._context.workload.names[index] for index in sorted(self._hub.absent)]
        return f"{self._join_timeout:g} s (executor.join_timeout); missing: {', '.join(missing)}"

    def submit(self, cohort: list[Task], priority: float) -> None:
        for task in cohort:
            if task.client is None:
                self._own_tasks.add(task.id)
                self._local.submit([task], priority)
            else:
                site = self._hub.sites[self._context.workload.names[task.client]]
                self._hub.assign(task, site, self._parcel_of(task))

    def _parcel_of(self, task: Task) -> ModelParcel:
        if self._parcel is None or self._parcel.model is not task.model:
            try:
                parcel = self._parcel = ModelParcel(task.model)
            except ValueError as error:
                raise JobError(f"the task {task.name!r} cannot be sent to a site: {error}") from None
            if parcel.base is not None and parcel.fixed:
                if self._digest[0] != parcel.base.fixed_version:
                    self._digest = parcel.base.fixed_version, wire.digest_of(parcel.fixed)
                parcel.fixed_digest = self._digest[1]
        return self._parcel

    def _header(self, assignment: Assignment) -> TaskHeader:
        task, parcel = assignment.task, assignment.parcel
        oldest = self._oldest_states.get(assignment.site.index) if self._resumable else task.state
        return TaskHeader(
            ticket=assignment.ticket,
            name=task.name,
            seed=task.seed,
            job_seed=self._context.spec.seed,
            delay=min(task.delay, threading.TIMEOUT_MAX),
            run=self._run,
            state=task.state.decode() if task.state else None,
            oldest_state=oldest.decode() if oldest else None,
            layout=parcel.layout_digest,
            fixed=parcel.fixed_digest,
            items=parcel.items,
        )

    def wait(self, timeout: float | None) -> list[Outcome]:
        # The scheduler asks again only when the workflow has had the last outcomes.
        self._hub.release(self._taken_bytes)
        self._taken_bytes, self._parcel = 0, None
        if timeout is None and not (self._hub.open or self._own_tasks or self._hub.news):
            self._idle_since = min(self._idle_since, time.monotonic())
            if time.monotonic() - self._idle_since > self._join_timeout:
                raise JobError(f"no site that the workflow could use came in {self._timed_out()}")
        else:
            self._idle_since = math.inf
        return self._collect(_SWEEP_SECONDS if timeout is None else min(timeout, _SWEEP_SECONDS))

    def _collect(self, timeout: float) -> list[Outcome]:
        outcomes, timeout = [], 0 if self._hub.news else timeout
        if self._own_tasks:
            outcomes, timeout = self._local.wait(timeout), 0
            self._own_tasks.difference_update(outcome.task for outcome in outcomes)
        with contextlib.suppress(queue.Empty):
            self._woken.get(timeout=timeout)
            while True:
                self._woken.get_nowait()
        self._sweep()
        while self._hub.news:
            match news := self._hub.news.popleft():
                case Remark(event, level, data):
                    self._context.emit(event, level=level, **data)
                case Joined():
                    self._welcome(news)
                case Arrival():
                    outcomes.append(self._opened(news))
                case Outcome():
                    outcomes.append(news)
        return outcomes

    def _sweep(self) -> None:
        if time.monotonic() >= self._next_sweep:
            self._admissions.refresh()
            self._hub.sweep(self._admissions.serials)
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS

    def _welcome(self, joined: Joined) -> None:
        site, hello = joined.site, joined.hello
        self._examples[site.index] = hello.examples or 0
        self._has_data |= hello.examples is not None
        self._scorers[:] = sorted({*self._scorers, site.index} - (set() if hello.scores else {site.index}))
        workload = self._context.workload
        epochs = _epochs(options_of(workload.own_trainers.get(site.name, workload.trainer)))
        report = {"examples": hello.examples, "epochs": epochs, "delta_updates": hello.delta_updates}
        if self._confidential:
            report = {}
        self._context.emit("site_joined", client=site.name, message=f"{site.name} joined", **report)

    def _opened(self, arrival: Arrival) -> Outcome:
        task, site = arrival.assignment.task, arrival.assignment.site
        self._taken_bytes += arrival.upload.nbytes
        try:
            return arrival.upload.outcome(task.id, self._filters, self.allocator)
        except Exception as error:
            self._hub.warn("upload_refused", site.name, f"its reply was refused: {explain(error)}")
            return Outcome(task.id, error=f"lost: the reply of {site.name} was refused: {explain(error)}", fault="lost")

    def wake(self) -> None:
        self._woken.put(None)
        if self._own_tasks or self._server is None:
            self._local.wake()

    def discard(self, task: int) -> None:
        self._hub.withdraw(task)

    def unreachable(self) -> Collection[int]:
        self._sweep()
        return self._hub.absent

    def checkpointed(self, oldest_states: Mapping[int, bytes]) -> None:
        self._oldest_states = oldest_states

    def cleanup_memory(self) -> None:
        self._local.cleanup_memory()

    def close(self, completed: bool) -> None:
        server, self._server, self._parcel = self._server, None, None
        try:
            if server is not None:
                server.stop(Notice(kind="completed") if completed else self._failure_notice())
                self._hub.news.clear()
        finally:
            self._local.close(completed)

    def _failure_notice(self) -> Notice | None:
        """None for a job that was only interrupted: its sites wait for it to be resumed."""
        try:
            self._context.check_cancelled()
        except BaseException:
            return None
        return Notice(kind="dismissed", problems=[("", "the job failed; its server has the reason")])


def _data_at_sites(workload: Workload) -> list[Any]:
    """The job's sources of data that some site loads."""
    sources = [*workload.own_data.values()]
    return [*sources, workload.data] if workload.data and len(sources) < len(workload.names) else sources


def _epochs(options: dict[str, Any]) -> int | None:
    if options.get("epochs", 0) is None and options.get("steps") is None:
        return 1
    return epochs if type(epochs := options.get("epochs")) is int and epochs >= 0 else None


def _examples_at_joining(run: Path) -> dict[str, int | None]:
    """Each site's examples when it last joined. In a run that 0.1.0 began, the sites kept no record of their own."""
    examples = {}
    with (run / "events.jsonl").open("rb") as lines:
        for line in lines:
            if b'"site_joined"' in line:
                with contextlib.suppress(ValueError, KeyError):
                    event = json.loads(line)
                    examples[event["client"]] = event["examples"]
    return examples


def _run_id(run: Path) -> str:
    """Sites file their state under it, so it lasts across resumes."""
    path = run / "network-run-id"
    if not path.exists():
        write_atomically(path, lambda temporary: temporary.write_text(secrets.token_hex(8)))
    return path.read_text()
