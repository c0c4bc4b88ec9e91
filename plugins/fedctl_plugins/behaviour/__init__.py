"""How simulated clients behave: their reply delays, and how they are sampled."""

from fedctl import Registry, hookimpl
from fedctl_plugins.behaviour import delays, samplers


@hookimpl
def register(registry: Registry) -> None:
    registry.add("delay", "lognormal", delays.Lognormal)
    registry.add("sampler", "uniform", samplers.Uniform)
