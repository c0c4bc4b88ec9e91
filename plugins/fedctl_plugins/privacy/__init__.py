"""Client-level differential privacy."""

from fedctl import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.add("privacy", "gaussian", "fedctl_plugins.privacy.gaussian:Gaussian")
