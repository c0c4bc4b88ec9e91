"""How simulated clients behave: their reply delays, their periods offline, and how they are sampled."""

from fedctl import Registry, hookimpl
from fedctl_plugins.behaviour import delays, offline, samplers


@hookimpl
def register(registry: Registry) -> None:
    registry.add("delay", "lognormal", delays.Lognormal)
    registry.add("delay", "pareto", delays.Pareto)
    registry.add("delay", "groups", delays.Groups)
    registry.add("delay", "device", delays.Device)
    registry.add("offline", "periodic", offline.Periodic)
    registry.add("offline", "periods", offline.Periods)
    registry.add("sampler", "uniform", samplers.Uniform)
    registry.add("sampler", "weighted", samplers.Weighted)
    registry.add("sampler", "group", samplers.Group)
    registry.add("sampler", "responsiveness", samplers.Responsiveness)
