"""A real site: it downloads a task, trains with its own copy of the job, and uploads."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc
import torch
from pydantic import ValidationError

from fedctl import (
    SCORE,
    Arena,
    Client,
    FilteredUpdate,
    FLModel,
    JobError,
    Outcome,
    Plan,
    Runtime,
    Task,
    Workload,
    derive_seed,
)
from fedctl_plugins.network import protocol
from fedctl_plugins.network.agreement import options_of, takes_a_share, terms_of
from fedctl_plugins.network.executor import NetworkExecutor
from fedctl_plugins.network.kits import Kit
from fedctl_plugins.network.link import Link
from fedctl_plugins.network.parcels import ModelReader, ReplyParcel
from fedctl_plugins.network.protocol import Briefing, Hello, ReplyHeader, TaskHeader, explain
from fedctl_plugins.network.sharing import fingerprint_of, fingerprint_task, may_be_own
from fedctl_plugins.network.states import States

_MAX_NOTES, _MAX_NOTE = 200, 2000


class JobEnded(BaseException):
    """Gets a site out of its training. Not an Exception, so that a trainer cannot swallow it."""


class _SiteRuntime(Runtime):
    """Stops half way through the filters, and leaves the update in ``filtered``. The server does the other half."""

    filtered: FilteredUpdate | None = None

    def filter(self, result: FLModel, task: Task, client: Client) -> int:
        self.filtered = FilteredUpdate.encode(result.params, task.model.params, self.filters, client)
        return self.filtered.nbytes


class _Answer(NamedTuple):
    ticket: str
    label: str
    reply: ReplyParcel


class Site:
    """``is_training`` is true while the job's own code runs, which an end of the job may have to interrupt."""

    def __init__(
        self, plan: Plan, kit: Kit, states: States, device: torch.device, patience: float, say: Callable[[str], None]
    ) -> None:
        index, executor = plan.workload.names.find(kit.name), plan.executor
        assert index is not None and isinstance(executor, NetworkExecutor)
        self._plan, self._name, self._index = plan, kit.name, index
        self._states, self._device, self._say = states, device, say
        self._arena = Arena()
        self.is_training = False
        self._using_the_runtime = threading.Lock()  # a briefing, on the link's thread, may replace it
        self._set_up(plan.workload)
        self.link = Link(kit, executor.address, executor.liveness_timeout, self._greet, patience, say)

    def _set_up(self, workload: Workload) -> None:
        name, index, device = self._name, self._index, self._device
        runtime = _SiteRuntime(workload, device, self._arena if device.type == "cpu" else None, only=[index])
        self._runtime = runtime  # before the data is loaded, so that two copies of it are never held
        setup = runtime.set_up()
        self._reader = ModelReader(setup.params.placed(self._arena), self._arena)
        self._test_rows = setup.test_chunks[-1][1] if setup.test_chunks else 0
        self._notes = [(level, text) for level, text in setup.notes if level != "info"]  # those are about cohorts
        self._all_examples = 0 if setup.num_samples is None else int(setup.num_samples.sum())
        self._hello = Hello(
            protocol=protocol.VERSION,
            site=name,
            briefing=None,
            takes_a_share=takes_a_share(workload, name),
            job=terms_of(workload, name, setup.params.layout),
            examples=None if setup.num_samples is None else int(setup.num_samples[index]),
            epochs=_epochs(options_of(workload.own_trainers.get(name, workload.trainer))),
            delta_updates=self._plan.spec.clients.delta_updates,
            scores=bool(self._test_rows) or index in setup.test_clients,
        )

    def _greet(self, briefing: Briefing | None) -> Hello:
        if briefing is not None and briefing != self._hello.briefing:
            with self._using_the_runtime:
                self._find_data(briefing)
            self._hello.briefing = briefing
            if (examples := self._hello.examples) is not None:
                share = f", its share of the job's {self._all_examples}" if examples != self._all_examples else ""
                self._say(f"trains on {examples} examples{share}")
        return self._hello

    def _find_data(self, briefing: Briefing) -> None:
        """A shared dataset is dealt by the server's seed, or the sites' parts would overlap."""
        workload = self._runtime.workload
        undecided = may_be_own(workload, self._name)
        if not undecided or briefing.fingerprint is not None:
            if briefing.seed != workload.seed and takes_a_share(workload, self._name):
                self._set_up(dataclasses.replace(workload, seed=briefing.seed))
            if not undecided or briefing.fingerprint == fingerprint_of(self._runtime.client_for(fingerprint_task())):
                return
        assert workload.data is not None
        self._set_up(dataclasses.replace(self._plan.workload, own_data={self._name: workload.data}))

    def run(self, on_end: Callable[[], None] = lambda: None) -> None:
        """Returns if the job completes, or else raises SpecError or JobError. Another thread calls ``on_end``."""
        attending = threading.Thread(target=self.link.stay, args=[on_end], name="fedctl-link", daemon=True)
        attending.start()
        try:
            with contextlib.suppress(JobEnded):
                self._work()
            self.is_training = False
            if self.link.failure is not None:
                raise self.link.failure
            if error := self._runtime.finish(self._index).error:
                raise JobError(f"the job is complete, but the site's trainer failed to finish:\n{error}")
        finally:
            self.is_training = False
            self.link.close()
            attending.join()
            self._arena.close()

    def _work(self) -> None:
        answer: _Answer | None = None
        failed = False
        while session := self.link.session(after_failure=failed):
            try:
                if answer is None:
                    answer = self._take_a_task(session)
                else:
                    self._say(f"{answer.label}: {self.link.upload(session, answer.ticket, answer.reply)}")
                    answer = None
                failed = False
            except (grpc.RpcError, EOFError):
                failed = True
            except ValueError:
                if not self.link.ended.is_set():  # gRPC's error for a closed channel
                    raise

    def _take_a_task(self, session: str) -> _Answer:
        reader = self._reader
        messages = self.link.fetch(session, reader.held)
        if (first := next(messages, None)) is None:
            raise EOFError
        try:
            header = TaskHeader.model_validate_json(first)
        except ValidationError as error:
            raise JobError(f"the server sent a malformed task: {explain(error)}") from None
        label = "scoring" if header.name == SCORE else header.name
        try:
            model = reader.read(header, messages)
            next(messages, None)
            if model.params is not None:
                model.params = model.params.placed(self._runtime.allocator)
        except (grpc.RpcError, EOFError):
            raise
        except Exception as error:
            messages.cancel()
            reply = ReplyParcel(self._reply_header(f"the site cannot read its task: {explain(error)}"))
        else:
            with self._using_the_runtime:
                label, reply = f"round {model.current_round}, {label}", self._reply(header, model)
        if reply.header.error is not None:
            self._say(f"{label} failed:\n{reply.header.error}")
        return _Answer(header.ticket, label, reply)

    def _reply(self, header: TaskHeader, model: FLModel) -> ReplyParcel:
        try:
            outcome = self._train(header, model)
            token = outcome.state and self._states.write(header, outcome.state)
        except OSError as error:
            return ReplyParcel(self._reply_header(f"the site cannot read or write its client.state: {error}"))
        filtered, self._runtime.filtered = self._runtime.filtered, None
        self._notes += outcome.notes
        self.link.ended.wait(header.delay)
        if outcome.result is None:
            return ReplyParcel(self._reply_header(outcome.error))
        reply, deltas = self._reply_header(None), self._plan.spec.clients.delta_updates
        reply.state = token or None
        try:
            return ReplyParcel.of(reply, outcome.result, model.params, filtered, deltas)
        except ValueError as error:
            return ReplyParcel(ReplyHeader(error=f"its reply cannot be sent: {error}", notes=reply.notes))

    def _reply_header(self, error: str | None) -> ReplyHeader:
        notes, self._notes = self._notes, []
        if len(notes) > _MAX_NOTES:
            left_out = f"{len(notes) - _MAX_NOTES} more lines were left out: the limit is {_MAX_NOTES} a turn"
            notes = [*notes[:_MAX_NOTES], ("info", left_out)]
        return ReplyHeader.model_validate(
            {
                "error": error and _printable(error)[-protocol.MAX_TEXT :],
                "notes": [
                    (level if level in protocol.LEVELS else "info", _printable(text)[:_MAX_NOTE])
                    for level, text in notes
                ],
            }
        )

    def _train(self, header: TaskHeader, model: FLModel) -> Outcome:
        state, own_seed = self._states.read(header), self._plan.spec.seed
        seed = header.seed if own_seed == header.job_seed else derive_seed(own_seed, header.seed)
        task = Task(0, header.name, self._index, model, seed, state)
        if header.name != SCORE:  # a scoring can overtake a result, and so name a state that is no longer the last
            self._states.prune(header)
        elif self._test_rows:  # the job's one test set, which the server does not have
            task.client, model.meta["rows"] = None, (0, self._test_rows)
        self.is_training = True
        if self.link.ended.is_set():
            raise JobEnded
        [outcome] = self._runtime.run([task])
        self.is_training = False
        return outcome


def _epochs(options: dict[str, Any]) -> int | None:
    if options.get("epochs", 0) is None and options.get("steps") is None:
        return 1
    return epochs if type(epochs := options.get("epochs")) is int and epochs >= 0 else None


def _printable(text: object) -> str:
    return str(text).encode(errors="backslashreplace").decode()
