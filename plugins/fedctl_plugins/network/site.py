"""A real site: it downloads a task, trains with its own copy of the job, and uploads."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import grpc
import torch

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
from fedctl_plugins.network.link import Link, open_channel
from fedctl_plugins.network.parcels import ModelReader, ReplyParcel
from fedctl_plugins.network.protocol import Hello, ReplyHeader, Request, TaskHeader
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
        self._set_up(plan.workload)
        channel = open_channel(kit, executor.address, executor.liveness_timeout)
        self.link = Link(channel, executor.address, self._greet, patience, say)

    def _set_up(self, workload: Workload) -> None:
        name, index, device = self._name, self._index, self._device
        runtime = _SiteRuntime(workload, device, self._arena if device.type == "cpu" else None, only=[index])
        setup, self._runtime = runtime.set_up(), runtime
        self._reader = ModelReader(setup.params.placed(self._arena), self._arena)
        self._test_rows = setup.test_chunks[-1][1] if setup.test_chunks else 0
        self._notes = setup.notes
        examples = None if setup.num_samples is None else int(setup.num_samples[index])
        if setup.num_samples is not None and examples != (total := int(setup.num_samples.sum())):
            self._say(f"the job shares its data out among its clients: {examples} of {total} examples are this site's")
        self._hello = Hello(
            protocol=protocol.VERSION,
            site=name,
            job_seed=None,
            job=terms_of(workload, name, setup.params.layout),
            examples=examples,
            epochs=_epochs(options_of(workload.own_trainers.get(name, workload.trainer))),
            delta_updates=self._plan.spec.clients.delta_updates,
            scores=bool(self._test_rows) or index in setup.test_clients,
        )

    def _greet(self, job_seed: int | None) -> Hello:
        """A shared dataset is dealt by the server's seed, or the sites' parts would overlap."""
        workload = self._runtime.workload
        if job_seed is not None and job_seed != workload.seed and takes_a_share(workload, self._name):
            self._set_up(dataclasses.replace(workload, seed=job_seed))
        return self._hello.model_copy(update={"job_seed": job_seed})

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
        answered: tuple[TaskHeader, ReplyParcel] | None = None
        failed = False
        while session := self.link.session(after_failure=failed):
            try:
                if answered is None:
                    answered = self._answer(*self._download(session))
                else:
                    answer = self.link.upload(session, answered[0].ticket, answered[1])
                    self._say(f"{answered[0].name}: {answer}")
                    answered = None
                failed = False
            except (grpc.RpcError, EOFError):
                failed = True
            except ValueError:
                if not self.link.ended.is_set():  # gRPC's error for a closed channel
                    raise

    def _download(self, session: str) -> tuple[TaskHeader, FLModel]:
        messages = self.link.fetch(session, Request(fixed=self._reader.digest))
        if (first := next(messages, None)) is None:
            raise EOFError
        header = TaskHeader.model_validate_json(first)
        model = self._reader.read(header, messages)
        next(messages, None)
        return header, model

    def _answer(self, header: TaskHeader, model: FLModel) -> tuple[TaskHeader, ReplyParcel]:
        if model.params is not None:
            model.params = model.params.placed(self._runtime.allocator)
        try:
            outcome = self._train(header, model)
            token = outcome.state and self._states.write(header, outcome.state)
        except OSError as error:
            outcome, token = Outcome(0, error=f"the site cannot read or write its client.state: {error}"), None
        notes, self._notes = [*self._notes, *outcome.notes][:_MAX_NOTES], []
        reply = ReplyHeader.model_validate(
            {
                "error": outcome.error and _printable(outcome.error)[-protocol.MAX_TEXT :],
                "state": token or None,
                "notes": [
                    (level if level in protocol.LEVELS else "info", _printable(text)[:_MAX_NOTE])
                    for level, text in notes
                ],
            }
        )
        filtered, self._runtime.filtered = self._runtime.filtered, None
        self.link.ended.wait(header.delay)
        if outcome.result is None:
            self._say(f"{header.name} failed:\n{outcome.error}")
            return header, ReplyParcel(reply)
        deltas = self._plan.spec.clients.delta_updates
        return header, ReplyParcel.of(reply, outcome.result, model.params, filtered, deltas)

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
