"""The inside of a worker, on any executor: it holds the data, module and trainer, and turns tasks into outcomes."""

import copy
import functools
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from fedctl.data import FederatedData
from fedctl.errors import JobError, SpecError
from fedctl.failures import no_room_message
from fedctl.filtering import FilteredReply
from fedctl.hoststate import borrowed_generators
from fedctl.model import FLModel
from fedctl.params import Params
from fedctl.participant import Client, JobInfo, Shard, seed_generators
from fedctl.personal import has_local_tensors, hide_local_tensors, keep_local_tensors, personal_params
from fedctl.spec import EDITION
from fedctl.store import Allocator, allocator_for
from fedctl.tasks import BUILD_MODEL, FINISH, SCORE, Outcome, Setup, Task
from fedctl.updates import BadUpdateError, checked_result, map_tensors, size_of
from fedctl.workload import Workload, derive_seed
from fedctl.workspace import Workspace, build_module, initial_params

SERVER = "server"
_KEEP_MODULE_BELOW = 64 << 20  # a larger one is built again only if a trainer asks for it


class Runtime:
    """Uses the process's global generators. Call ``set_up`` once, then ``run``.

    ``only`` limits it to some clients' data: one at a real site, none at its server.
    """

    def __init__(
        self,
        workload: Workload,
        device: torch.device | None = None,
        allocator: Allocator | None = None,
        only: list[int] | None = None,
    ) -> None:
        self.workload, self._only = workload, only
        self.device = device or torch.device("cpu")
        self.allocator = allocator or allocator_for(self.device)
        self._job = JobInfo(workload.name, workload.seed, len(workload.names), workload.code.base, workload.edition)
        self._workspace: Workspace | None = None
        self._holder: object = None
        self._trainers: dict[str | None, Any] = {}
        self._trainer_failure: BaseException | None = None

    def set_up(self) -> Setup:
        """Raises SpecError or JobError, with any traceback in the message."""
        try:
            return self._set_up()
        except (SpecError, JobError):
            raise
        except (Exception, SystemExit) as error:
            message = no_room_message(error) or f"setting up the job failed:\n{describe_error(error)}"
            raise JobError(message) from None

    def _set_up(self) -> Setup:
        workload = self.workload
        self.data = FederatedData(workload, self._only)
        self.filters = [component.build() for component in workload.filters]
        try:
            for name, component in ((None, workload.trainer), *workload.own_trainers.items()):
                seed_generators(derive_seed(workload.seed, "trainer"), self.device)
                self._trainers[name] = component.build()
        except (Exception, SystemExit) as error:
            self._trainer_failure = error  # reported by each task, with its client and round
        trainer = self._trainers.get(None)
        setup = Setup(self._build_model(None) if workload.model else Params().placed(self.allocator), self.data.sizes())
        setup.data_fingerprint = self.data.fingerprint()
        setup.resolved = {f"data.{name}": value for name, value in self.data.resolved.items()}
        if setup.num_samples is not None and self._only is None:
            if not setup.num_samples.any():
                raise JobError("no client has any training data")
            setup.label_counts = self.data.label_counts()
        if self._trainer_failure is None and self._only != []:
            self._prepare(setup)
        setup.cohort_size = getattr(trainer, "cohort_size", 1) if hasattr(trainer, "train_cohort") else 1
        self._cohort_size = setup.cohort_size
        if any(getattr(each, "resident", False) for each in self._trainers.values()):
            setup.resident, setup.cohort_size = True, 1
        self._evaluator = trainer if hasattr(trainer, "evaluate") else workload.evaluator and workload.evaluator.build()
        if self._evaluator is not None and self.data.test:
            rows = len(self.data.test)
            chunk = getattr(self._evaluator, "evaluation_chunk", None) or rows
            setup.test_chunks = [(start, min(start + chunk, rows)) for start in range(0, rows, chunk)]
        elif self._evaluator is not None:
            setup.test_clients = list(self.data.test_clients())
        return setup

    def _prepare(self, setup: Setup) -> None:
        sizes = np.zeros(1, dtype=np.int64) if setup.num_samples is None else setup.num_samples
        for name, trainer in self._trainers.items():
            index = self.workload.names.find(name) if name else (self._only or [int(sizes.argmax())])[0]
            if hasattr(trainer, "prepare_job") and (self._only is None or index in self._only):
                # Private memory: what the trainer keeps of it may be inherited by several workers.
                model = FLModel(params=setup.params.to(self.device), current_round=0)
                client = self.client_for(Task(-1, "prepare", index, model, derive_seed(self.workload.seed, "prepare")))
                client.reseed()
                resolved = trainer.prepare_job(model.snapshot(), client, sizes) or {}
                if name is None:
                    setup.resolved |= {f"trainer.{option}": value for option, value in resolved.items()}
                    setup.notes += client.notes

    def _build_model(self, name: str | None) -> Params:
        module = build_module(self.workload, name)
        weights = self.workload.weights if name is None else None
        local_keys = getattr(self._trainers.get(None), "local_keys", ())
        # A real site keeps all of a tied local tensor to itself, whichever edition its server names.
        edition = EDITION if self._only else self.workload.edition
        params = initial_params(module, weights, local_keys, self.allocator, edition)
        if name is None and (params.nbytes < _KEEP_MODULE_BELOW or hasattr(self._trainers.get(None), "prepare_job")):
            self._workspace = Workspace(module, self.device)
        return params

    def _module(self, holder: object, params: Params | None, state: bytes | None) -> nn.Module:
        if params is None and self._holder is not holder:  # the initial weights, not those that the last client left
            with borrowed_generators():
                params = self._build_model(None)
        if self._workspace is None:
            with borrowed_generators():  # the task's own draws must not depend on whether this worker had built it
                self._workspace = Workspace(build_module(self.workload), self.device)
        if self._holder is not holder:
            self._workspace.load(params and personal_params(params, state))
            self._holder = holder
        return self._workspace.module

    def client_for(self, task: Task) -> Client:
        """The client as a trainer sees it during this task."""
        index = task.client
        name = SERVER if index is None else self.workload.names[index]
        datasets: Callable[[], tuple[Shard | None, Shard | None]]
        datasets = functools.partial(self._score_data, task) if task.name == SCORE else lambda: self.data.of(index or 0)
        module = functools.partial(self._module, object(), task.model.params, task.state)
        config = copy.deepcopy(self.workload.config[name]) if index is not None and name in self.workload.config else {}
        return Client(
            name,
            -1 if index is None else index,
            config,
            self.device,
            self._seed_of(task),
            datasets,
            module,
            task.state,
            self._job,
        )

    def _seed_of(self, task: Task) -> int:
        """Every evaluation at a client has one seed, so that random augmentation cannot move a model's score."""
        if task.name in (SCORE, "evaluate") and self.workload.edition > 1:
            return derive_seed(self.workload.seed, SCORE, task.model.meta.get("rows", task.client))
        return task.seed

    def _score_data(self, task: Task) -> tuple[Shard | None, Shard | None]:
        if task.client is not None and "rows" not in task.model.meta:
            shard = self.data.of(task.client)[1]
        else:
            assert self.data.test is not None
            shard = Shard(self.data.test.dataset, self.data.test.indices[slice(*task.model.meta["rows"])])
        return shard, shard

    def run(self, cohort: list[Task]) -> list[Outcome]:
        """An outcome for each task, in order. It never raises for a trainer's fault."""
        notes = []
        try:
            replies = self._train_together([task for task in cohort if self._is_stackable(task)])
        except (Exception, SystemExit) as error:  # run one by one, the tasks show whose fault it is
            replies = {}
            notes = [("warning", f"train_cohort failed, so its clients train one by one:\n{describe_error(error)}")]
        outcomes = [self._outcome(task, replies.pop(task.id, None)) for task in cohort]
        for outcome in outcomes if notes else ():  # on each, since any of them may be let go unread
            outcome.notes[:0] = notes
        return outcomes

    def place(self, model: FLModel) -> None:
        """Move each ``Params`` of a task that came from another machine, those in its extras too, to this device."""

        def placed(value: Any) -> Any:
            return value.placed(self.allocator) if isinstance(value, Params) else value

        model.params, model.extras = placed(model.params), map_tensors(model.extras, placed)

    def finish(self, client: int) -> Outcome:
        """For a real site, once the job is complete. In a simulation the scheduler sends this task itself."""
        return self.run([Task(-1, FINISH, client, FLModel(), derive_seed(self.workload.seed, FINISH, client))])[0]

    def _is_stackable(self, task: Task) -> bool:
        if self._cohort_size == 1 or task.name != "train" or task.client is None:
            return False
        return self.workload.names[task.client] not in self._trainers

    def _train_together(self, tasks: list[Task]) -> dict[int, tuple[Client, Any]]:
        if not tasks:
            return {}
        clients = [self.client_for(task) for task in tasks]
        replies = list(self._trainers[None].train_cohort([task.model.snapshot() for task in tasks], clients))
        if len(replies) != len(tasks):
            raise BadUpdateError(f"it returned {len(replies)} results for {len(tasks)} clients")
        for task, client, reply in zip(tasks, clients, replies, strict=True):
            self._keep_local_tensors(reply, task.model.params, client)
        return {task.id: (client, reply) for task, client, reply in zip(tasks, clients, replies, strict=True)}

    def _outcome(self, task: Task, trained: tuple[Client, Any] | None) -> Outcome:
        client = trained[0] if trained else self.client_for(task)
        try:
            if task.name == BUILD_MODEL:
                return Outcome(task.id, FLModel(params=self._build_model(task.model.meta["name"])))
            reply = trained[1] if trained else self._turn(task, client)
            if isinstance(reply, BaseException):
                raise reply
            has_weight = getattr(reply, "num_samples", None) is not None
            result = checked_result(
                reply, task.model.params, 1 if has_weight or client.data is None else len(client.data)
            )
            del reply, trained
            if task.name == SCORE:
                scores = FLModel(metrics=result.metrics, metric_weights=result.metric_weights)
                scores.num_samples = result.num_samples
                return Outcome(task.id, scores, notes=client.notes)
            if task.name == "train" and task.model.params and result.num_samples:
                self._check_trained(result, task, client)
            if has_local_tensors(task.model.params):
                hide_local_tensors(result, task.model.params)
            nbytes = self.filter(result, task, client) if self.filters else size_of(result)
            return Outcome(task.id, result, client.changed_state(), nbytes, notes=client.notes)
        except (Exception, SystemExit) as error:
            return Outcome(task.id, error=describe_error(error), error_type=type(error).__name__, notes=client.notes)

    def _check_trained(self, result: FLModel, task: Task, client: Client) -> None:
        if result.params is None and not result.extras and self.workload.needs_params:
            raise BadUpdateError("its reply has no params, which this workflow needs")
        if result.params is None or self._workspace is None or not client.has_used_module:
            return
        if name := self._workspace.unfrozen():
            client.log(f"unfroze {name!r}, but what is frozen in the job's model never leaves a client", "warning")
        base = task.model.params
        if not name and (name := self._workspace.changed_frozen(base)):
            client.log(f"changed {name!r}, but a frozen weight starts each turn as it was: make it a buffer", "warning")
        is_as_it_came = result.params.version == base.version
        if is_as_it_came and personal_params(base, task.state) != self._workspace.module.state_dict():
            client.log("trained client.module but returned the model as it came: return its state_dict()", "warning")

    def filter(self, result: FLModel, task: Task, client: Client) -> int:
        """Take a result through the filters and back, and return its size in transit. A real site stops half way."""
        base = task.model.params
        client.reseed()
        filtered = FilteredReply.take_from(result, base, self.filters, client, with_extras=self.workload.edition > 1)
        nbytes = size_of(result) + filtered.nbytes
        filtered.put_into(result, base, self.filters)
        arrived = checked_result(result, base)
        result.params, result.extras = arrived.params, arrived.extras
        return nbytes

    def _turn(self, task: Task, client: Client) -> Any:
        if self._trainer_failure is not None:
            return self._trainer_failure
        own = client.name if task.client is not None and client.name in self._trainers else None
        trainer, method = self._trainers[own], task.name
        if task.name == FINISH:
            if getattr(trainer, "resident", False):
                client.reseed()
                trainer.finish(client)
            return FLModel()
        if task.name == SCORE:
            trainer, method = trainer if hasattr(trainer, "evaluate") else self._evaluator, "evaluate"
        elif (overrides := task.model.meta.get("trainer")) and not getattr(trainer, "reads_overrides", False):
            if not isinstance(overrides, Mapping):
                raise BadUpdateError('meta["trainer"] must be a dict of options')
            component = self.workload.own_trainers[own] if own else self.workload.trainer
            trainer = component.override(overrides).build()
        if task.name != SCORE and hasattr(trainer, "run_task"):  # it takes tasks of every name
            turn = functools.partial(trainer.run_task, method)
        elif method.startswith("_") or not callable(turn := getattr(trainer, method, None)):  # type: ignore[assignment]
            raise BadUpdateError(f"the trainer {type(trainer).__name__} has no method for the task {method!r}")
        return self._call(turn, task, client)

    def _call(self, turn: Callable[[FLModel, Client], Any], task: Task, client: Client) -> Any:
        """Call a trainer's method with the client's own model, and keep the local tensors that it trains."""
        model, given = task.model.snapshot(), task.model.params
        if has_local_tensors(given):
            given = personal_params(given, task.state)
            model.params = given.snapshot()
        client.reseed()
        with torch.enable_grad():
            reply = turn(model, client)
        self._keep_local_tensors(reply, given, client)
        return reply

    def _keep_local_tensors(self, reply: object, given: Params, client: Client) -> None:
        if has_local_tensors(given) and isinstance(reply, FLModel) and reply.params and self.workload.edition > 1:
            keep_local_tensors(reply, given, client)


def describe_error(error: BaseException) -> str:
    """Text, since not every exception survives pickling."""
    if isinstance(error, BadUpdateError | SpecError):  # these say what to change, and a traceback adds nothing
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()
