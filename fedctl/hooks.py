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


class Hooks:
    """The ``has_`` flags spare the per-task hooks their cost when nobody implements them."""

    def __init__(self, controller: object, plugins: Iterable[object]) -> None:
        self._controller, self._manager = controller, _Manager("fedctl")
        self._manager.add_hookspecs(hookspecs)
        for plugin in {id(plugin): plugin for plugin in plugins}.values():
            self._manager.register(_Holder(plugin))
        self.has_before_send = bool(self._manager.hook.before_send.get_hookimpls())
        self.has_after_receive = bool(self._manager.hook.after_receive.get_hookimpls())

    def call(self, hook: str, **arguments: Any) -> Any:
        return getattr(self._manager.hook, hook)(controller=self._controller, **arguments)
