"""One job's plugin manager."""

from collections.abc import Iterable
from typing import Any

from fedctl.registry import new_plugin_manager


class Hooks:
    """The ``has_`` flags spare the per-task hooks their cost when nobody implements them."""

    def __init__(self, controller: object, plugins: Iterable[object]) -> None:
        self._controller, self._manager = controller, new_plugin_manager()
        for number, plugin in enumerate(plugins):
            if not self._manager.is_registered(plugin):
                self._manager.register(plugin, name=str(number))
        self.has_before_send = bool(self._manager.hook.before_send.get_hookimpls())
        self.has_after_receive = bool(self._manager.hook.after_receive.get_hookimpls())

    def call(self, hook: str, **arguments: Any) -> Any:
        return getattr(self._manager.hook, hook)(controller=self._controller, **arguments)
