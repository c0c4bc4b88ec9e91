"""The components on offer, found through the entry-point group ``fedctl``."""

import functools
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

import pluggy

from fedctl import hookspecs
from fedctl.controller import ModelController
from fedctl.errors import suggestion
from fedctl.jobcode import import_path
from fedctl.signatures import parameters_of

HOOK_NAMES = [name for name, value in vars(hookspecs).items() if hasattr(value, "fedctl_spec")]


class Offer(NamedTuple):
    kind: str
    name: str
    target: Any
    origin: str

    def load(self) -> Any:
        return pkgutil.resolve_name(self.target) if isinstance(self.target, str) else self.target


def hooks_of(plugin: object) -> dict[str, pluggy.HookImpl]:
    """A plugin's hooks by name. Raises ValueError for one that pluggy would never call, or would call wrongly."""
    if isinstance(plugin, type):
        raise ValueError(f"pass an instance of {plugin.__name__}, not the class")
    manager = pluggy.PluginManager("fedctl")
    manager.add_hookspecs(hookspecs)
    try:
        manager.register(plugin)
    except pluggy.PluginValidationError as error:
        raise ValueError(str(error)) from None
    hooks = {}
    for caller in manager.get_hookcallers(plugin) or ():
        hooks[caller.name], *others = caller.get_hookimpls()
        if others:
            raise ValueError(f"it implements the hook {caller.name!r} twice")
        if caller.name in HOOK_NAMES:
            _check_hook(caller.name, hooks[caller.name])
        elif not hooks[caller.name].optionalhook:
            raise ValueError(f"{caller.name!r} is not a hook{suggestion(caller.name, HOOK_NAMES)}")
    return hooks


def _check_hook(name: str, hook: pluggy.HookImpl) -> None:
    if inspect.iscoroutinefunction(hook.function):
        raise ValueError(f"hook {name!r} is async, and hooks are called without an event loop")
    is_wrapper = hook.wrapper or hook.hookwrapper
    if is_wrapper and name in ("register", "on_event"):
        raise ValueError(f"hook {name!r} cannot be a wrapper")
    if inspect.isgeneratorfunction(hook.function) and not is_wrapper:
        raise ValueError(f"hook {name!r} yields, so it needs @hookimpl(wrapper=True)")
    for argument in parameters_of(hook.function):
        if argument.name in getattr(hookspecs, name).__annotations__ and argument.name not in hook.argnames:
            raise ValueError(f"hook {name!r} would never be passed {argument.name!r}: give it no default and no *")


class Registry:
    """Components by kind and name. ``failures`` describes each installed plugin that could not be loaded."""

    def __init__(self) -> None:
        self._offers: defaultdict[str, dict[str, list[Offer]]] = defaultdict(dict)
        self._origin = "fedctl"
        self.failures: list[str] = []
        self.add("executor", "local", "fedctl.local.executor:LocalExecutor")
        # A distribution parses its metadata each time that it is asked its name.
        name_of = functools.cache(lambda distribution: distribution.name)
        for entry_point in sorted(entry_points(group="fedctl"), key=lambda point: point.name):
            origin = name_of(entry_point.dist) if entry_point.dist else entry_point.value
            try:
                self._discover(entry_point, origin)
            except (Exception, SystemExit) as error:
                reason = f"{type(error).__name__}: {error}"
                self.failures.append(f"plugin {entry_point.name!r} of {origin} failed to load: {reason}")

    def _discover(self, entry_point: EntryPoint, origin: str) -> None:
        loaded, self._origin = entry_point.load(), origin
        if isinstance(loaded, type):
            self.add("workflow" if issubclass(loaded, ModelController) else "plugin", entry_point.name, loaded)
        elif self.include(loaded, origin):
            self.add("plugin", entry_point.name, loaded)

    def include(self, plugin: object, origin: str) -> bool:
        """Take what a plugin's ``register`` hook offers. Returns whether it has other hooks."""
        hooks, self._origin = hooks_of(plugin), origin
        if not hooks:
            raise ValueError("it has no hooks: mark them with @fedctl.hookimpl")
        if register := hooks.pop("register", None):
            register.function(*[self for _ in register.argnames])
        return bool(hooks)

    def add(self, kind: str, name: str, target: Any) -> None:
        """Offer a class or function, or its ``module:attribute``, which is then imported only when needed."""
        offers = self._offers[kind].setdefault(name, [])
        if all(offer.target != target for offer in offers):
            offers.append(Offer(kind, name, target, self._origin))

    def __iter__(self) -> Iterator[Offer]:
        for kind in sorted(self._offers):
            for _, offers in sorted(self._offers[kind].items()):
                yield from offers

    def find(self, kind: str, name: str) -> Offer:
        """Raises LookupError for a name that is unknown, or that two plugins claim."""
        offers = self._offers[kind].get(name, [])
        if not offers:
            failures = "".join(f" ({failure})" for failure in self.failures)
            hint = suggestion(name, self._offers[kind])
            hint += "" if hint.endswith("?") else "; write your own as module:attribute"
            raise LookupError(f"unknown {kind} {name!r}{hint}{failures}")
        if len(offers) > 1:
            rivals = " and ".join(f"{offer.origin} ({import_path(offer.load())})" for offer in offers)
            raise LookupError(f"the {kind} {name!r} is offered by {rivals}; name one as module:attribute")
        return offers[0]

    def name_of(self, kind: str, target: Any) -> str | None:
        """The name under which a class or function is offered, if it is."""
        attribute = f":{getattr(target, '__qualname__', '')}"
        for name, (offer, *rivals) in self._offers[kind].items():
            unlikely = isinstance(offer.target, str) and not offer.target.endswith(attribute)  # spares an import
            if not rivals and not unlikely and offer.load() is target:
                return name
        return None

    def origin_of(self, plugin_name: str) -> str:
        """The distribution behind an entry of a job's ``plugins``."""
        return next((offer.origin for offer in self._offers["plugin"].get(plugin_name, ())), "the job")
