"""One job's plugin manager."""

from collections.abc import Iterable
from typing import Any

import pluggy

from fedctl import hookspecs
from fedctl.registry import hooks_of


class _Holder:
    """Stands in for a plugin, since pluggy takes equal ones, such as two fresh dataclasses, for the same."""

    def __init__(self, plugin: object) -> None:
        self.hooks = hooks_of(plugin)
        vars(self).update({name: hook.function for name, hook in self.hooks.items()})


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: Any, name: str) -> pluggy.HookimplOpts | None:
        return plugin.hooks[name].opts if name in plugin.hooks else None


def _manager_of(plugins: Iterable[object]) -> _Manager:
    manager = _Manager("fedctl")
    manager.add_hookspecs(hookspecs)
    for plugin in {id(plugin): plugin for plugin in plugins}.values():
        manager.register(_Holder(plugin))
    return manager


def listeners_among(plugins: Iterable[object]) -> list[pluggy.HookImpl]:
    """The plugins' ``on_event`` hooks, each once, in the order in which any hook is called."""
    return [hook.plugin.hooks["on_event"] for hook in reversed(_manager_of(plugins).hook.on_event.get_hookimpls())]  # type: ignore[attr-defined]


class Hooks:
    """The ``has_`` flags spare the per-task hooks their cost when nobody implements them."""

    def __init__(self, controller: object, plugins: Iterable[object]) -> None:
        self._controller = controller
        self._manager = _manager_of(plugins)
        self.may_change_results = any(
            (hook.wrapper or hook.hookwrapper) and "aggregator" not in hook.argnames
            for hook in self._manager.hook.send_model_and_wait.get_hookimpls()
        )
        self.has_before_send = bool(self._manager.hook.before_send.get_hookimpls())
        self.has_after_receive = bool(self._manager.hook.after_receive.get_hookimpls())

    def call(self, hook: str, **arguments: Any) -> Any:
        return getattr(self._manager.hook, hook)(controller=self._controller, **arguments)
