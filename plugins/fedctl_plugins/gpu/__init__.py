"""The `gpu` executor."""

import fedctl


@fedctl.hookimpl
def register(registry: "fedctl.Registry") -> None:
    registry.add("executor", "gpu", f"{__name__}.executor:GpuExecutor")
