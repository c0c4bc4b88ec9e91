"""Plugins that copy a job's metrics to experiment trackers."""

from fedctl import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.add("plugin", "tensorboard", "fedctl_plugins.trackers.tensorboard:TensorBoard")
    registry.add("plugin", "mlflow", "fedctl_plugins.trackers.mlflow:MLflow")
