"""The `ray` executor: a simulation spread over an existing Ray cluster."""

import fedctl


@fedctl.hookimpl
def register(registry: "fedctl.Registry") -> None:
    registry.add("executor", "ray", f"{__name__}.executor:RayExecutor")
