"""A real site: it downloads a task, judges it by its rules, trains with its own copy of the job, and uploads."""

import contextlib
import dataclasses
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import grpc
import torch
from pydantic import ValidationError

from fedctl import (
    SCORE,
    Arena,
    Client,
    FilteredReply,
    FLModel,
    JobError,
    Outcome,
    Plan,
    Problem,
    Runtime,
    SiteRules,
    SpecError,
    Task,
    Workload,
    derive_seed,
)
from fedctl_plugins.network import protocol
from fedctl_plugins.network.agreement import disagreements, terms_of
from fedctl_plugins.network.copies import with_all_its_data
from fedctl_plugins.network.executor import NetworkExecutor
from fedctl_plugins.network.kits import Kit
from fedctl_plugins.network.link import Link
from fedctl_plugins.network.parcels import ModelReader, ReplyParcel
from fedctl_plugins.network.protocol import Briefing, Hello, ReplyHeader, TaskHeader, explain
from fedctl_plugins.network.states import States


class JobEnded(BaseException):
    """Gets a site out of its training. Not an Exception, so that a trainer cannot swallow it."""


class _SiteRuntime(Runtime):
    """Stops half way through the filters, and leaves their output in ``filtered``. The server does the other half."""

    filtered: FilteredReply | None = None

    def filter(self, result: FLModel, task: Task, client: Client) -> int:
        client.reseed(secrets.randbits(63))  # the server knows the task's seed, and could take a filter's noise off
        self.filtered = FilteredReply.take_from(result, task.model.params, self.filters, client)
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
        self._shares_data = executor.share_data
        self._accepted: Briefing | None = None
        self._set_up(plan.workload)
        self.link = Link(kit, executor.address, executor.liveness_timeout, self._greet, patience, say)

    def _set_up(self, workload: Workload) -> None:
        index, device = self._index, self._device
        if not self._shares_data:
            workload = with_all_its_data(workload, self._name)
        runtime = _SiteRuntime(workload, device, self._arena if device.type == "cpu" else None, only=[index])
        self._runtime = runtime  # before the data is loaded, so that two copies of it are never held
        setup = runtime.set_up()
        self._layout, self._fingerprint = setup.params.layout, setup.data_fingerprint
        self._rules = SiteRules(self._plan, self._layout)
        self._reader = ModelReader(setup.params.placed(self._arena), self._arena)
        self._test_rows = setup.test_chunks[-1][1] if setup.test_chunks else 0
        self._scores = bool(self._test_rows) or index in setup.test_clients
        self._examples = None if setup.num_samples is None else int(setup.num_samples[index])
        self._log([note for note in setup.notes if note[0] != "info"])  # those are about cohorts

    def _log(self, notes: list[tuple[str, str]]) -> None:
        for level, text in notes:
            self._say(f"{level}: {text}")

    def _greet(self, briefing: Briefing | None) -> Hello:
        """Raises SpecError if the server's job is not the site's."""
        hello = Hello(protocol=protocol.VERSION, site=self._name)
        if briefing is not None:
            if briefing != self._accepted:
                self._accept(briefing)
            hello.briefing, hello.examples, hello.scores = briefing.key, self._examples, self._scores
            hello.delta_updates = self._plan.spec.clients.delta_updates
        return hello

    def _accept(self, briefing: Briefing) -> None:
        own, running = self._plan.workload, self._runtime.workload
        # A common dataset is dealt by the server's seed, or the sites' shares would overlap.
        seed = briefing.seed if self._shares_data else own.seed
        if (seed, briefing.edition) != (running.seed, running.edition):
            with self._using_the_runtime:
                self._set_up(dataclasses.replace(own, seed=seed, edition=briefing.edition))
        problems = disagreements(briefing.terms, terms_of(own, self._name, self._layout, self._shares_data))
        if problems := problems or list(self._data_changes(briefing)):
            raise SpecError(problems)
        if self._fingerprint is not None:
            self._states.keep_data_of(briefing.run, self._fingerprint)
        if self._examples is not None:
            self._say(f"trains on {self._examples} examples{', its share of the common data' * self._shares_data}")
        self._accepted = briefing

    def _data_changes(self, briefing: Briefing) -> Iterator[Problem]:
        if self._plan.spec.checkpoint.accept_changed_data:
            return
        advice = "to go on with it as it is now, add --set checkpoint.accept_changed_data=true"
        earlier = self._states.data_of(briefing.run)
        if earlier not in (None, self._fingerprint):
            yield Problem("data", f"has changed since this site joined the run; {advice}")
        elif earlier is None and briefing.examples not in (None, self._examples):
            yield Problem(
                "data",
                f"has {self._examples} examples, but this site joined the run with {briefing.examples}. If that was "
                f"its share of a common dataset, set executor.share_data here and at the server. Or, {advice}",
            )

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
        label = "scoring" if header.name == SCORE else repr(header.name[:80])[1:-1]  # on one line
        try:
            model = reader.read(header, messages)
            next(messages, None)
            self._runtime.place(model)
        except (grpc.RpcError, EOFError):
            raise
        except Exception as error:
            messages.cancel()
            reply = self._refusal(f"the site cannot read its task: {explain(error)}")
        else:
            with self._using_the_runtime:
                label, reply = f"round {model.current_round!r:.20}, {label}", self._reply(header, model)
        if reply.header.error is not None:
            self._say(f"{label} failed: {reply.header.error}")
            label += ", its error"
        return _Answer(header.ticket, label, reply)

    def _reply(self, header: TaskHeader, model: FLModel) -> ReplyParcel:
        if refusal := self._rules.judge_task(header.name, model):
            return self._refusal(str(refusal))
        try:
            outcome = self._train(header, model)
            filtered, self._runtime.filtered = self._runtime.filtered, None
            self._log(outcome.notes)
            if outcome.result is None:
                return self._failure(outcome.error_type, outcome.error)
            extras = filtered.extras.outline if filtered and filtered.extras else outcome.result.extras
            if refusal := self._rules.judge_reply(FLModel(params=outcome.result.params, extras=extras), model.params):
                if refusal.private:
                    self._say(refusal.private)
                return self._refusal(str(refusal))
            token = outcome.state and self._states.write(header, outcome.state)
        except OSError as error:
            return self._failure(type(error).__name__, f"the site cannot read or write its client.state: {error}")
        self.link.ended.wait(header.delay)
        deltas = self._plan.spec.clients.delta_updates
        try:
            return ReplyParcel.of(ReplyHeader(state=token or None), outcome.result, model.params, filtered, deltas)
        except ValueError as error:
            return self._refusal(f"its reply cannot be sent: {error}")

    def _refusal(self, reason: str) -> ReplyParcel:
        """A reply that says why there is no result. The reason must be fedctl's own words, with none of the data."""
        return ReplyParcel(ReplyHeader(error=reason.encode(errors="backslashreplace").decode()[: protocol.MAX_TEXT]))

    def _failure(self, error_type: str | None, text: str | None) -> ReplyParcel:
        """A reply that names an error's type alone, since its text may quote the site's data."""
        reference = secrets.token_hex(4)
        self._say(f"error {reference}:\n{text}")
        return self._refusal(f"{error_type} at the site, whose own log has it as error {reference}")

    def _train(self, header: TaskHeader, model: FLModel) -> Outcome:
        state, own_seed = self._states.read(header), self._plan.spec.seed
        seed = header.seed if own_seed == header.job_seed else derive_seed(own_seed, header.seed)
        if header.name != SCORE:  # a scoring can overtake a result, and so name a state that is no longer the last
            self._states.prune(header)
        else:  # on all of the site's test data, whatever rows the server names
            model.meta = {"rows": (0, self._test_rows)} if self._test_rows else {}
        self.is_training = True
        if self.link.ended.is_set():
            raise JobEnded
        [outcome] = self._runtime.run([Task(0, header.name, self._index, model, seed, state)])
        self.is_training = False
        return outcome
