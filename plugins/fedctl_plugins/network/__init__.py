"""Real sites that dial in over gRPC with mutual TLS."""

from fedctl import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.add("executor", "network", "fedctl_plugins.network.executor:NetworkExecutor")
