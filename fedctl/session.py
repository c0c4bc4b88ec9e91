"""A running job as its workflow sees it: the work behind each ``ModelController`` method, and the default hooks."""

import functools
import math
import weakref
from collections.abc import Sequence

import numpy as np

from fedctl.aggregation import Aggregator
from fedctl.cohorts import CohortRule
from fedctl.conditions import Conditions
from fedctl.errors import JobError, check_non_negative_int
from fedctl.events import EventLog
from fedctl.exchange import Batch, Callback, Exchange
from fedctl.executor import ExecutorContext
from fedctl.hooks import Hooks
from fedctl.hookspecs import hookimpl
from fedctl.memory import cleanup_memory
from fedctl.metrics import MetricsMean
from fedctl.model import FLModel
from fedctl.personal import has_local_tensors, personal_params
from fedctl.plan import Plan
from fedctl.population import Roster
from fedctl.progress import Progress
from fedctl.rundir import RunDirectory
from fedctl.scheduler import Patience, Scheduler
from fedctl.shelf import Shelf
from fedctl.site_rules import Refusal, SiteRules
from fedctl.tasks import BUILD_MODEL, FINISH, Setup
from fedctl.work import WorkMeter
from fedctl.workload import derive_seed

_NAMED_CLIENTS = 10  # in one warning


class Session:
    def __init__(
        self, plan: Plan, context: ExecutorContext, setup: Setup, directory: RunDirectory, events: EventLog
    ) -> None:
        executor, seed = plan.executor, plan.spec.seed
        self.controller, self.events, self.path = plan.workflow, events, directory.path
        self.patience = Patience()
        self._warned: set[object] = set()
        # Real sites apply the rules themselves.
        self._site_rules = None if executor.wall_clock else SiteRules(plan, setup.params.layout)
        self.rng = np.random.default_rng(derive_seed(seed, "workflow"))
        self.hooks = Hooks(self.controller, [_Defaults(self), *plan.plugins])
        self.shelf = Shelf(setup.params, executor.allocator)
        roster = Roster(plan.workload.names, plan.workload.config, setup.num_samples)
        lanes = executor.parallelism if setup.cohort_size == 1 else executor.cohort_lanes or context.cores
        rule = CohortRule(setup.cohort_size, lanes, setup.params.nbytes)
        conditions = Conditions(plan, roster, setup.params.nbytes, WorkMeter(plan, roster, events))
        self.scheduler = Scheduler(executor, conditions, roster, rule, seed, context.check_cancelled)
        self.scheduler.resident = setup.resident and not executor.wall_clock
        self.progress = Progress(self, plan, setup, directory, context.check_cancelled)
        self._skip_errors = skip_errors = plan.spec.clients.on_error == "skip"
        round_now = self.progress.round_now
        self.exchange = Exchange(
            self.scheduler, self.hooks, events, skip_errors, round_now, self._check_task, self._check_reply
        )
        self._has_model = plan.workload.model is not None

    def warn_once(self, message: str, subject: object = None) -> None:
        """Warn, unless there has been a warning on this subject, which by default is the message itself."""
        subject = message if subject is None else subject
        if subject not in self._warned:
            self._warned.add(subject)
            self.events.emit("log", level="warning", message=message)

    def means_of(self, pooled: MetricsMean) -> dict[str, float]:
        """A pool's means. Whatever they leave out is named in a warning, once for each metric and client."""
        for name, values in pooled.left_out.items():
            clients = [client for client in values if (name, client) not in self._warned]
            self._warned.update((name, client) for client in clients)
            if not clients:
                continue
            value = values[clients[0]]
            if not isinstance(value, float):
                message = f"the metric {name} is left out of the means: a {type(value).__name__} is not one number"
                self.warn_once(message)
            elif clients != [None]:
                who = ", ".join(map(str, clients[:_NAMED_CLIENTS])) + ", ..." * (len(clients) > _NAMED_CLIENTS)
                self.warn_once(f"the metric {name} is {value} at {who}; the mean is that of the other clients")
        return pooled.result()

    def _check_task(self, name: str, model: FLModel) -> None:
        if self._site_rules is not None:
            self._warn_of(self._site_rules.judge_task(name, model))

    def _check_reply(self, name: str, result: FLModel) -> None:
        self.controller.check_reply(name, result)
        if self._site_rules is not None:
            self._warn_of(self._site_rules.judge_reply(result, result._base))

    def _warn_of(self, refusal: Refusal | None) -> None:
        if refusal is not None:
            detail = refusal.private and f"; {refusal.private}"
            self.warn_once(f"at real sites, a task of this job would be {refusal}{detail}")

    def finish_clients(self) -> None:
        """Let a resident trainer's clients end, as a script does when ``is_running()`` turns false."""
        scheduler = self.scheduler
        if not scheduler.resident:
            return
        for task in list(scheduler.tasks.values()):
            scheduler.remove(task)
        clients = sorted(scheduler.task_counts)
        outcomes = scheduler.run_own(FINISH, [(client, FLModel()) for client in clients], None)
        for client, outcome in zip(clients, outcomes, strict=True):
            self.exchange.log_notes(outcome, name := scheduler.roster.names[client])
            if outcome.error is not None:
                message = f"{name} failed after its last task:\n{outcome.error}"
                if not self._skip_errors:
                    raise JobError(message)
                self.events.emit("log", level="warning", message=message, client=name)

    def load_model(self, name: str | None) -> FLModel:
        if (saved := self.shelf.saved.get(name)) is not None:
            return saved.snapshot()
        return self.shelf.adopt(self.hooks.call("load_model", name=name), "the load_model hook's model")

    def initial_model(self, name: str | None) -> FLModel:
        if name is None or not self._has_model:
            return FLModel(params=self.shelf.reference.snapshot())
        [outcome] = self.scheduler.run_own(BUILD_MODEL, [(None, FLModel(meta={"name": name}))], name)
        if outcome.result is None:
            raise JobError(f"building the model {name!r} failed:\n{outcome.error}")
        return outcome.result

    def save_model(self, model: FLModel, name: str | None) -> None:
        if name is None:
            self.progress.catch_up()
        self.shelf.publish(model, name)
        if name is None:
            self.progress.note_save(model)
        else:
            self._add_local_tensors(self.shelf.saved[name], model.client or name)
        if self.hooks.call("save_model", model=self.shelf.saved[name].snapshot(), name=name) is False:
            self.shelf.for_disk.add(name)

    def _add_local_tensors(self, saved: FLModel, owner: str) -> None:
        """Complete a model that is one client's: its result, or a model saved under its name."""
        index = self.scheduler.roster.names.find(owner)
        if index is None or not has_local_tensors(saved.params):
            return
        if self.scheduler.executor.wall_clock:
            self.warn_once("models saved for single sites lack their trained local_keys, which never leave a site")
        else:
            saved.params = personal_params(saved.params, self.scheduler.states.get(index))

    def sample_clients(self, count: int | None, among: Sequence[str] | None) -> list[str]:
        self.progress.catch_up()
        if count is not None:
            count = int(count) if isinstance(count, np.integer) else count
            check_non_negative_int("num_clients", count)
            if count > (total := len(self.scheduler.roster)):
                raise JobError(f"the workflow asked for {count} clients, but the job has {total}")
        return list(self.hooks.call("sample_clients", num_clients=count, among=among))

    def sample_idle(self, count: int | None, among: Sequence[str] | None) -> list[str]:
        scheduler, names = self.scheduler, self.scheduler.roster.names
        indices = None if among is None else self._indices(among)
        wants_all = count is None or count >= len(names if indices is None else indices)
        while count != 0:
            # A client that fails at once would otherwise be asked again and again before a slow one can reply.
            idle = scheduler.idle(indices, self.exchange.tally.resting if scheduler.tasks else ())
            chosen = idle.indices().tolist() if wants_all else scheduler.conditions.choose(count or 0, idle)
            if chosen or self.exchange.outstanding:
                return [names[index] for index in chosen]
            if not scheduler.await_client(indices):
                if among is None:
                    raise JobError("no client will ever be available again")
                break
        return []

    def _indices(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"expected a list of clients, such as [{names!r}]")
        return [self.scheduler.roster.index_of(name) for name in names]

    def send(
        self,
        name: str,
        data: FLModel | None,
        targets: Sequence[str] | None,
        min_responses: int | None,
        timeout: float,
        callback: Callback | None,
        will_wait: bool = False,
    ) -> Batch:
        self.progress.catch_up()
        if not isinstance(name, str):
            raise TypeError("the first argument is the task's name; pass the model as data=")
        if not 0 <= timeout < math.inf:
            raise ValueError(f"timeout must be 0 or more seconds, but got {timeout}")
        check_non_negative_int("min_responses", min_responses or 0)
        indices = range(len(self.scheduler.roster)) if targets is None else self._indices(targets)
        if indices:
            self.patience = Patience(timeout, waits_for_all=not 0 < (min_responses or 0) < len(indices))
        prepare = functools.partial(self.shelf.adopt, what="data")
        model = prepare(FLModel() if data is None or not indices else data)
        self.progress.stamp(model)
        # A trainer may return the model that it was given, and must not report these as its own.
        model.metrics = model.metric_weights = model.num_samples = model.client = model.error = None
        return self.exchange.send(name, model, indices, min_responses, timeout, callback, prepare, will_wait)

    def send_and_wait(
        self,
        name: str,
        data: FLModel | None,
        targets: Sequence[str] | None,
        min_responses: int | None,
        timeout: float,
        aggregator: Aggregator | None,
    ) -> list[FLModel]:
        folding = None if aggregator is None else _Folding(aggregator)
        results: list[FLModel] = self.hooks.call(
            "send_model_and_wait",
            task_name=name,
            data=FLModel() if data is None else data,
            targets=list(self.scheduler.roster.names) if targets is None else targets,
            min_responses=min_responses,
            timeout=timeout,
            aggregator=folding,
        )
        return results if folding is None else folding.settle(results)

    def receive(self, timeout: float | None, before: float | None) -> FLModel | None:
        self.progress.catch_up()
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, but got {timeout}")
        if before is None:
            return self.exchange.receive(math.inf if timeout is None else self.scheduler.now + timeout)
        if timeout is not None or not math.isfinite(before):
            raise ValueError(f"before must be a time on the job clock, given without a timeout, but got {before}")
        result = self.exchange.receive(math.nextafter(before, -math.inf))
        if result is None and self.scheduler.now < before:
            self.scheduler.set_clock(before)
        return result


class _Folding:
    """Stands before a workflow's aggregator, so that it ends up with the results that the hooks return."""

    def __init__(self, aggregator: Aggregator) -> None:
        self._aggregator, self.result = aggregator, aggregator.result
        self._folded: weakref.WeakSet[FLModel] = weakref.WeakSet()
        self._count = 0

    def add(self, result: FLModel) -> None:
        self._aggregator.add(result)
        self._folded.add(result)
        self._count += 1

    def settle(self, results: list[FLModel]) -> list[FLModel]:
        for result in results:
            if result.params is not None and result not in self._folded:
                self.add(result)
        if self._count > len(results):
            raise JobError(
                "a send_model_and_wait hook dropped or replaced a result that the workflow's aggregator had already "
                "taken; a wrapper that does so must not name the argument `aggregator`"
            )
        return [result if result.params is None else result.with_params(None) for result in results]


class _Defaults:
    """The last implementation of each hook."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @hookimpl(trylast=True)
    def load_model(self, name: str | None) -> FLModel:
        return self._session.initial_model(name)

    @hookimpl(trylast=True)
    def sample_clients(self, num_clients: int | None, among: Sequence[str] | None) -> list[str]:
        return self._session.sample_idle(num_clients, among)

    @hookimpl(trylast=True)
    def send_model_and_wait(
        self,
        task_name: str,
        data: FLModel,
        targets: Sequence[str],
        min_responses: int | None,
        timeout: float,
        aggregator: Aggregator | None,
    ) -> list[FLModel]:
        results = []
        if self._session.hooks.may_change_results:  # they are folded once the hooks have had their say
            aggregator = None

        def collect(result: FLModel) -> None:
            if aggregator is not None:
                aggregator.add(result)
                result = result.with_params(None)
            results.append(result)

        batch = self._session.send(task_name, data, targets, min_responses, timeout, collect, will_wait=True)
        self._session.exchange.wait_for(batch)
        return results

    @hookimpl(trylast=True)
    def save_model(self, name: str | None) -> bool:
        self._session.shelf.for_disk.add(name)
        return True

    @hookimpl(trylast=True)
    def cleanup_memory(self) -> bool:
        cleanup_memory(cuda_empty_cache=True)
        self._session.scheduler.executor.cleanup_memory()
        self._session.events.emit("memory_cleaned", level="debug")
        return True
