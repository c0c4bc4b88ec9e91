"""Trainers that run existing code: a script that loops on `fedctl.client`, and a Flower client."""

import fedctl


@fedctl.hookimpl
def register(registry: "fedctl.Registry") -> None:
    registry.add("trainer", "script", f"{__name__}.script:Script")
    registry.add("trainer", "flower", f"{__name__}.flower:Flower")
