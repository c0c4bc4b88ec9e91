"""One run of a job, from its directory to its summary."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from fedctl.capture import capture, check_same_job, restore
from fedctl.checkpoint_folder import Checkpoint, CheckpointFolder
from fedctl.document import apply_settings
from fedctl.errors import JobCancelledError, JobError, Problem, SpecError
from fedctl.events import EventLog
from fedctl.executor import ExecutorContext
from fedctl.failures import Cancelled, failure_of, first_of
from fedctl.hoststate import single_threaded, without_callers_modes
from fedctl.local.process import WorkerProcess, usable_cores
from fedctl.model import FLModel
from fedctl.plan import Plan, make_plan
from fedctl.policy import Policy
from fedctl.progress import GoalReached
from fedctl.resolver import jsonable
from fedctl.results import Result, summarise
from fedctl.resuming import check_may_restart, check_same_data, edition_of
from fedctl.rundir import RunDirectory, unsavable
from fedctl.session import Session
from fedctl.signatures import signature_of
from fedctl.tasks import Setup
from fedctl.workload import Workload


class JobRun:
    """Owns a plan and a locked directory. Call ``execute`` once, on any thread; it releases both."""

    def __init__(self, plan: Plan, directory: RunDirectory) -> None:
        self.plan, self.directory = plan, directory
        self.label = plan.spec.name  # the job, in events and logs
        self.events: EventLog | None = None
        self.core_share: Callable[[], int | None] = lambda: None
        self.spare: WorkerProcess | None = None
        self._checkpoint: Checkpoint | None = None
        self._passed_over: list[str] | None = None  # a list when resuming
        self._has_begun = False  # until then, a run that is being resumed stays as it was
        self._session: Session | None = None
        self._cancelled = False
        self._fault: str | None = None
        self.in_user_code = False  # and not yet storing the results
        self._leaving_user_code = threading.Lock()
        self._thread: int | None = None
        self.summary: dict[str, Any] | None = None

    @classmethod
    def new(cls, plan: Plan, output: Path | None = None, root: Path = Path("runs")) -> Self:
        with contextlib.ExitStack() as undo, _refused_without_access(f"cannot make the run directory {output or root}"):
            undo.callback(plan.close)
            directory = RunDirectory.create(output) if output else RunDirectory.create_under(root, plan.spec.name)
            undo.callback(directory.close)
            directory.write_json("job.json", plan.document)
            undo.pop_all()
        return cls(plan, directory)

    @classmethod
    def resumed(
        cls,
        path: Path,
        settings: Mapping[str, Any] | None = None,
        plugins: Sequence[object] = (),
        policy: Policy | None = None,
        base: Path | None = None,
    ) -> Self:
        """Raises SpecError, having changed nothing, if the run cannot be continued."""
        with contextlib.ExitStack() as undo, _refused_without_access(f"cannot resume {path}"):
            directory = RunDirectory.reopen(path)
            undo.callback(directory.close)
            settings = {**edition_of(directory.path), **(settings or {})}
            plan = make_plan(directory.path, settings, base=base, plugins=plugins, policy=policy)
            undo.callback(plan.close)
            if not plan.workflow.resumable:
                raise SpecError(
                    f"the workflow {plan.document['workflow']['type']!r} does not set resumable = True, "
                    "so what it keeps between rounds may not be in a checkpoint"
                )
            self = cls(plan, directory)
            folder = CheckpointFolder(directory.path)
            self._checkpoint, self._passed_over = folder.newest(len(directory.history))
            if self._checkpoint is None:
                check_may_restart(directory.path, folder.numbers(), self._passed_over)
            else:
                check_same_job(self._checkpoint, plan.document)
            directory.drop_torn_event()
            undo.pop_all()
        return self

    def abandon(self) -> None:
        """Release a run that will not be executed."""
        self.directory.close()
        self.plan.close()

    def cancel(self, fault: str | None = None) -> None:
        """From any thread, or a signal handler. With a ``fault``, the job ends as failed, for that reason."""
        if not self._cancelled:
            self._fault, self._cancelled = fault, True
        self.plan.executor.wake()

    def interrupt(self) -> None:
        """From another thread: raise inside a cancelled job whose Python code never waits, as Ctrl-C would."""
        with self._leaving_user_code:
            thread, self._thread = self._thread, None
            if thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Cancelled))

    def _check_cancelled(self) -> None:
        if self._cancelled:
            raise Cancelled

    def execute(self) -> Result:
        """Raises JobError, SpecError for what only a worker could find out, or the caller's KeyboardInterrupt."""
        plan, directory = self.plan, self.directory
        with contextlib.ExitStack() as stack:
            stack.callback(self.abandon)
            stack.enter_context(single_threaded())
            stack.enter_context(without_callers_modes())
            log_path = directory.path / "events.jsonl"
            with _refused_without_access(f"cannot write {log_path}"):
                events = self.events = EventLog(log_path, self.label, plan.plugins, plan.workflow.confidential)
            stack.callback(events.close)
            stack.callback(self._forget_session, events)
            failure = failure_of(lambda: self._run_interruptibly(events))
            self.in_user_code = False
            if self._fault is not None and isinstance(failure, JobCancelledError):
                failure = JobError(self._fault)
            failure = first_of(failure, failure_of(lambda: self._store(interrupted=failure is not None)))
            failure = first_of(failure, failure_of(lambda: plan.executor.close(completed=failure is None)))
            failure = self._summarise(events, failure)
            if isinstance(failure, JobError):
                failure.path = directory.path
            if failure is not None:
                try:
                    raise failure
                finally:
                    failure = None  # or it and this frame would keep each other, and models, alive
            saved = self._session.shelf.saved.get(None) if self._session else None
            model = FLModel() if saved is None else saved.with_params(saved.params and saved.params.to("cpu"))
            return Result(model, directory.history, directory.path)

    def _run_interruptibly(self, events: EventLog) -> None:
        try:
            self._thread = threading.get_ident()
            self._run(events)
        finally:
            with self._leaving_user_code:  # so that no interruption can land while the results are stored
                self._thread = None

    def _run(self, events: EventLog) -> None:
        plan, workflow = self.plan, self.plan.workflow
        self.in_user_code, resuming = True, self._passed_over is not None
        events.emit("job_started", path=str(self.directory.path), spec=plan.document, resumed=resuming)
        self._check_cancelled()
        session = self._session = self._open_session(events)
        workflow.state = getattr(workflow, "state", {})
        if resuming:
            self._go_back_to_checkpoint(session)
        self._has_begun = True
        self.directory.write_json("job.json", plan.document)
        if resuming:
            events.emit("job_resumed", rounds=len(self.directory.history), next_task=session.scheduler.next_id)
        events.clock = lambda: (session.progress.round_now(), session.scheduler.now)
        workflow._running = session
        with contextlib.suppress(GoalReached):
            workflow.run()
            if not session.progress.stopped:
                session.exchange.drain_callbacks()
        session.progress.finish()
        if plan.document["workflow"].get("num_rounds") == 0 and plan.workload.model and None not in session.shelf.saved:
            session.save_model(session.load_model(None), None)

    def _go_back_to_checkpoint(self, session: Session) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        for fault in self._passed_over or ():
            session.events.emit("log", level="warning", message=f"{fault}; going back further")
        if checkpoint is not None:
            restore(session, checkpoint)
        CheckpointFolder(self.directory.path).discard_after(checkpoint)
        (self.directory.path / "summary.json").unlink(missing_ok=True)
        if checkpoint is None:
            self.directory.truncate_history(0)

    def _open_session(self, events: EventLog) -> Session:
        plan, path = self.plan, self.directory.path
        if not plan.executor.wall_clock:  # real sites cannot reach it
            _tell_trainers(plan.workload, path)
        context = ExecutorContext(
            plan.spec, plan.document, plan.workload, path, usable_cores(), self.core_share, events.emit,
            self._check_cancelled, [self.spare] if self.spare else [],
        )  # fmt: skip
        try:
            setup = plan.executor.start(context)
        finally:
            while context.spares:
                context.spares.pop().close()
        if reason := unsavable(setup.params.layout):
            raise SpecError([Problem("model", f"could not be saved: {reason}")])
        _check_setup(plan, setup)
        if self._checkpoint is not None and not plan.spec.checkpoint.accept_changed_data:
            check_same_data(path, self._checkpoint, setup)
        _write_resolved(plan, jsonable(setup.resolved))
        for level, message in setup.notes:
            events.emit("log", level=level, message=message)
        if setup.label_counts:
            events.emit("data_partitioned", level="debug", label_counts=setup.label_counts)
        session = Session(plan, context, setup, self.directory, events)
        session.progress.checkpointer.data_fingerprint = setup.data_fingerprint
        return session

    def _store(self, interrupted: bool) -> None:
        if self._has_begun and (session := self._session) is not None:
            try:
                if interrupted:
                    session.progress.record_interrupted()
            finally:
                session.progress.checkpointer.close(capture(session, None))

    def _summarise(self, events: EventLog, failure: BaseException | None) -> BaseException | None:
        """Record how the job ended. Returns its failure, which may be that this record could not be written."""
        summary = summarise(self.plan, self.directory.history, self._session, failure)
        elapsed = round(events.elapsed, 3)
        if self._has_begun or self._passed_over is None:
            unwritten = failure_of(lambda: self.directory.write_json("summary.json", {**summary, "elapsed": elapsed}))
            if unwritten and not failure:
                failure = unwritten
                summary = summarise(self.plan, self.directory.history, self._session, failure)
        self.summary = {**summary, "elapsed": elapsed}
        return first_of(failure, failure_of(lambda: events.emit("job_ended", **summary)))

    def _forget_session(self, events: EventLog) -> None:
        """Break the cycles, so that the models go now and not at the next collection."""
        session, self._session, self.plan.workflow._running = self._session, None, None
        self._checkpoint = None
        if session is not None:
            for part in (session.progress, session.exchange, session.scheduler, session.shelf, session):
                vars(part).clear()
        vars(events).pop("clock")


@contextlib.contextmanager
def _refused_without_access(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecError(f"{what}: {error}") from None


def _tell_trainers(workload: Workload, run_directory: Path) -> None:
    """Pass the run directory to each trainer that has a parameter for it."""
    for trainer in (workload.trainer, *workload.own_trainers.values()):
        if "engine_run_directory" in signature_of(trainer.target).options:
            trainer.options["engine_run_directory"] = run_directory


def _check_setup(plan: Plan, setup: Setup) -> None:
    """Let each loader object to what only the loaded data and the built model can show."""
    for source in filter(None, (plan.workload.data, *plan.workload.own_data.values())):
        check = getattr(source.loader.target, "check_setup", None)
        if check and (problems := list(check(source.loader.options, plan, setup))):
            raise SpecError(problems)


def _write_resolved(plan: Plan, resolved: dict[str, Any]) -> None:
    """Put the choices that the workers made into the document, so that running it repeats them."""
    data = plan.document["data"]
    written = data if isinstance(data, dict) else {}
    derived = [path for path, value in resolved.items() if path.startswith("data.") and written.get(path[5:]) != value]
    if plan.workflow.confidential and derived:
        message = "would be worked out from the clients' data, which a private job must not reveal; give it yourself"
        raise SpecError(Problem(path, message) for path in derived)
    # Where each client writes its own whole entry there is no shared one to fill in.
    apply_settings(plan.document, {path: value for path, value in resolved.items() if data or path not in derived})
