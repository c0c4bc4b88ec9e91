"""A job checked as a whole, with its host-side parts built: all that is known before a worker starts."""

import inspect
import os
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, ValidationError

from fedctl.client_config import TAKES_SHARE, ignored_sections, own_source
from fedctl.controller import ModelController
from fedctl.document import apply_settings, copied, join, merged, read_document
from fedctl.errors import Problem, Problems, SpecError, suggestion
from fedctl.executor import Executor
from fedctl.goals import goal_problems
from fedctl.jobcode import JobCode, import_path, is_built_in
from fedctl.policy import Policy
from fedctl.population import ClientNames, FixedDelay
from fedctl.registry import Registry
from fedctl.resolver import Resolved, Resolver, jsonable, option_problems
from fedctl.signatures import Option
from fedctl.spec import MAX_CLIENTS, MAX_LISTED, ClientsSpec, JobSpec, problems_of
from fedctl.workload import DataSource, Workload

SpecSource = str | os.PathLike[str] | Mapping[str, Any] | JobSpec
_Seconds = Annotated[float, Field(ge=0)]
_DELAY, _DELAYS = Option("reply_delay", _Seconds), Option("reply_delay", list[_Seconds])


@dataclass
class Plan:
    """Good for one run. ``document`` is the spec with every default written out."""

    spec: JobSpec
    document: dict[str, Any]
    workload: Workload
    workflow: ModelController
    executor: Executor
    delay: Any
    offline: Any
    sampler: Any
    plugins: list[object]
    memory_gc_rounds: int
    import_failures: list[Problem] = field(default_factory=list)

    def close(self) -> None:
        """Forget the modules that were imported from beside the job file."""
        self.workload.code.close()


def make_plan(
    source: SpecSource,
    settings: Mapping[str, Any] | None = None,
    *,
    base: Path | None = None,
    plugins: Sequence[object] = (),
    policy: Policy | None = None,
) -> Plan:
    """Raises SpecError with every problem in the job. ``base`` and ``plugins`` are the host's own."""
    problems = Problems()
    policy = policy or Policy()
    if base is None and not policy.trusted:
        policy = replace(policy, files=False)
    document: object = source.written() if isinstance(source, JobSpec) else source
    folder = base or Path.cwd()
    if isinstance(source, str | os.PathLike):
        path = Path(source) / "job.json" if os.path.isdir(source) else Path(source)
        if isinstance(source, str) and not policy.trusted:  # unlike a Path, it may be a request's whole body
            try:
                policy.confine(path.absolute(), folder)
            except (ValueError, OSError, RuntimeError) as error:
                raise SpecError(f"{error}; a job file that the host itself chose is passed as a pathlib.Path") from None
        document, folder = read_document(path), base or path.parent
    written = copied(document, problems)
    if not isinstance(written, dict):
        raise SpecError("a job is a JSON object, with at least a workflow and clients")
    apply_settings(written, settings or {})
    for key in ("names", "reply_delay"):  # from Python
        if isinstance(clients := written.get("clients"), dict) and isinstance(clients.get(key), tuple | np.ndarray):
            clients[key] = copied(list(clients[key]), problems)
    if base is None and policy.trusted and isinstance(written.get("base"), str):
        folder /= written["base"]
    if not os.path.isdir(folder):
        advice = "" if base else "; name the job's own with --set base=DIR"
        raise SpecError([Problem("base", f"{folder} is not a folder{advice}")])
    code = JobCode(folder.resolve(), trusted=policy.trusted)
    try:
        return _Planner(written, code, policy, problems).plan(plugins)
    except BaseException:
        code.close()
        raise


class _Planner:
    def __init__(self, written: dict[str, Any], code: JobCode, policy: Policy, problems: Problems) -> None:
        self.written, self.code, self.problems = written, code, problems
        clients = written.get("clients")
        self.clients: dict[str, Any] = dict(clients) if isinstance(clients, dict | ClientsSpec) else {}
        count, names = self.clients.get("count"), self.clients.get("names")
        self.names = None
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            self.names = ClientNames(len(names), names)
        elif type(count) is int and 0 < count <= MAX_CLIENTS:
            self.names = ClientNames(count)
        self.resolver = Resolver(Registry(), code, policy, len(self.names) if self.names else None, problems)
        self.documents: dict[str, Any] = {}

    def plan(self, host_plugins: Sequence[object]) -> Plan:
        spec = None
        try:
            spec = JobSpec.model_validate(self.written)
        except ValidationError as error:
            self.problems.extend(problems_of(error, self.written))
        self.problems.extend(goal_problems(spec) if spec else ())
        plugins = self._plugins(host_plugins)
        workflow = self._part("workflow", "workflow") if "workflow" in self.written else None
        controller = self._built(workflow, "workflow", ModelController)
        if controller and (inspect.iscoroutinefunction(controller.run) or inspect.isgeneratorfunction(controller.run)):
            self.problems.append(Problem("workflow", "its run() must be an ordinary method, not async or a generator"))
        executor = self._built(self._part("executor", "executor", "local"), "executor", Executor)
        workload = self._workload(spec, data_is_here=not (executor and executor.wall_clock))
        delay = self._delay()
        offline = self._built(self._optional("offline", "clients.offline"), "clients.offline")
        sampler = self._built(self._part("sampler", "clients.sampler", "uniform"), "clients.sampler")
        if self.problems or not (spec and workflow and workload):
            raise SpecError(self.problems)
        if spec.edition > 1:
            self._check_client_config(workload, [controller, delay, offline, sampler, *plugins])
        document, workload.needs_params = self._document(spec), controller.needs_params
        gc_rounds, failures = workflow.engine_options["memory_gc_rounds"], self.resolver.import_failures
        plan = Plan(
            spec, document, workload, controller, executor, delay, offline, sampler, plugins, gc_rounds, failures
        )
        filters = [stage.build() for stage in workload.filters if hasattr(stage.target, "check_job")]
        for part in (controller, executor, delay, offline, sampler, *filters, *plugins):
            self.problems.extend(part.check_job(plan) if hasattr(part, "check_job") else ())
        if self.problems:
            raise SpecError(self.problems)
        return plan

    def _check_client_config(self, workload: Workload, built: list[Any]) -> None:
        components = [workload.trainer, *workload.own_trainers.values(), *workload.filters]
        readers = [*(each.target for each in components), *(type(each) for each in built if each is not None)]
        is_read = any(not is_built_in(reader) or getattr(reader, "names_code", False) for reader in readers)
        self.problems.extend(ignored_sections(workload.config, self.documents, self.resolver.registry, is_read))

    def _document(self, spec: JobSpec) -> dict[str, Any]:
        document = spec.model_dump(exclude={"clients": {"config"}})
        document["clients"]["config"] = spec.clients.config
        document["checkpoint"]["accept_changed_data"] = False  # it holds for one command, so job.json must not keep it
        apply_settings(document, {**self.documents, "base": str(self.code.base)})
        return dict(jsonable(document))

    def _written(self, path: str, default: Any = None) -> Any:
        section, _, key = path.rpartition(".")
        return (self.clients if section else self.written).get(key, default)

    def _part(self, kind: str, path: str, default: Any = None) -> Resolved | None:
        if resolved := self.resolver.resolve(kind, self._written(path, default), path):
            self.documents[path] = resolved.document
        return resolved

    def _optional(self, kind: str, path: str) -> Resolved | None:
        return None if self._written(path) is None else self._part(kind, path)

    def _parts(self, kind: str, path: str) -> dict[str, Resolved]:
        items = self._written(path)
        paths = {join(path, i): item for i, item in enumerate(items[:MAX_LISTED])} if isinstance(items, list) else {}
        parts = {at: part for at, item in paths.items() if (part := self.resolver.resolve(kind, item, at))}
        self.documents[path] = [part.document for part in parts.values()]
        return parts

    def _built(self, resolved: Resolved | None, path: str, expected: type = object) -> Any:
        if resolved is None:
            return None
        try:
            built = resolved.component.build()
        except SpecError as error:
            self.problems.extend(Problem(join(path, at) if at else path, message) for at, message in error.errors)
        except (ValueError, TypeError) as error:
            self.problems.append(Problem(path, str(error)))
        except Exception:
            self.problems.append(Problem(path, f"building it failed:\n{traceback.format_exc().rstrip()}"))
        else:
            if isinstance(built, expected):
                return built
            self.problems.append(Problem(path, f"a {type(built).__name__} is not a fedctl.{expected.__name__}"))
        return None

    def _plugins(self, host_plugins: Sequence[object]) -> list[object]:
        for plugin in host_plugins:
            self._include(plugin, "plugins", "the host")
        parts = self._parts("plugin", "plugins")
        listed = {path: plugin for path, part in parts.items() if (plugin := self._built(part, path)) is not None}
        for path, plugin in listed.items():
            self._include(plugin, path, self.resolver.registry.origin_of(parts[path].document["type"]))
        # pluggy calls the last one first, and the host must be able to overrule a job.
        unique = {id(plugin): plugin for plugin in reversed([*listed.values(), *host_plugins])}
        return list(reversed(unique.values()))

    def _include(self, plugin: object, path: str, origin: str) -> None:
        try:
            self.resolver.registry.include(plugin, origin)
        except ValueError as error:
            self.problems.append(Problem(path, f"{import_path(type(plugin))} of {origin}: {error}"))

    def _delay(self) -> Any:
        path = "clients.reply_delay"
        written = self._written(path, 0)
        if not isinstance(written, int | float | list):
            return self._built(self._part("delay", path), path)
        if isinstance(written, list) and self.names and len(written) != len(self.names):
            self.problems.append(Problem(path, f"has {len(written)} entries, but there are {len(self.names)} clients"))
        try:
            (_DELAYS if isinstance(written, list) else _DELAY).validate(written)
        except ValidationError as error:
            self.problems.extend(option_problems(error, written, path))
        return FixedDelay(written)

    def _workload(self, spec: JobSpec | None, data_is_here: bool) -> Workload | None:
        config = self._client_config()
        model = self._optional("model", "model")
        trainer = self._part("trainer", "trainer", "supervised")
        trainers = self._overrides("trainer", config, "supervised") if trainer else {}
        own_trainers = {join("clients.config", name, "trainer"): part for name, part in trainers.items()}
        filters = self._parts("filter", "filters")
        for path, part in {"trainer": trainer, **own_trainers, **filters}.items():
            if part and getattr(part.component.target, "validate_by_building", False):
                self._built(part, path)
        for needed in getattr(trainer and trainer.component.target, "requires", ()):
            if self.written.get(needed) is None and not any(needed in settings for settings in config.values()):
                self.problems.append(Problem(needed, f"the trainer {self.documents['trainer']['type']!r} needs one"))
        self.resolver.check_files = data_is_here
        before = len(self.problems)
        data = self._optional("data", "data")
        everyone_has_own = self.names and sum("data" in settings for settings in config.values()) == len(self.names)
        if everyone_has_own and all(problem.message == "this is required" for problem in self.problems[before:]):
            del self.problems[before:]  # the clients supply what the shared entry leaves out
        own_data = self._overrides("data", config) if len(self.problems) == before else {}
        self.resolver.check_files = True
        evaluator = self.resolver.resolve("trainer", "supervised", "trainer") if model and (data or own_data) else None
        if not (spec and self.names and trainer):
            return None
        sources = {name: DataSource(part.component, **part.engine_options) for name, part in own_data.items()}
        if spec.edition > 1:
            sources = self._own_sources(own_data, data, config, bool(everyone_has_own))
        return Workload(
            code=self.code,
            name=spec.name,
            seed=spec.seed,
            names=self.names,
            config=config,
            model=model.component if model else None,
            weights=model.engine_options["weights"] if model else None,
            data=DataSource(data.component, **data.engine_options) if data else None,
            own_data=sources,
            trainer=trainer.component,
            own_trainers={name: part.component for name, part in trainers.items()},
            evaluator=evaluator.component if evaluator else None,
            filters=[part.component for part in filters.values()],
            edition=spec.edition,
        )

    def _own_sources(
        self, own: dict[str, Resolved], common: Resolved | None, config: Mapping[str, Any], everyone_has_own: bool
    ) -> dict[str, DataSource]:
        sources = {}
        for name, part in own.items():
            path = join("clients.config", name, "data")
            try:
                sources[name] = own_source(config[name]["data"], part, common, everyone_has_own, path)
            except SpecError as error:
                self.problems.extend(problem for problem in error.errors if problem not in self.problems)
        return sources

    def _client_config(self) -> dict[str, dict[str, Any]]:
        written = self.clients.get("config")
        items = written.items() if isinstance(written, dict) else ()
        config = {name: settings for name, settings in items if isinstance(settings, dict)}
        for name in config:
            if self.names and name not in self.names:
                hint = suggestion(str(name), self.names[:30])
                self.problems.append(Problem(join("clients.config", name), f"there is no such client{hint}"))
        return config

    def _overrides(self, kind: str, config: Mapping[str, Any], default: Any = None) -> dict[str, Resolved]:
        shared, parts = self.written.get(kind, default), {}
        for name, settings in config.items():
            if kind not in settings:
                continue
            changes = settings[kind]
            if kind == "data" and isinstance(changes, dict):
                changes = {key: value for key, value in changes.items() if key != TAKES_SHARE}
            if part := self.resolver.resolve(kind, merged(shared, changes), join("clients.config", name, kind)):
                parts[name] = part
        return parts
