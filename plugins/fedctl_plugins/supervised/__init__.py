"""The `supervised` trainer, with the optimisers, losses and schedules that a job can name."""

import fedctl

_OPTIMIZERS = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "LBFGS")
_LOSSES = {
    "cross_entropy": f"{__name__}.losses:CrossEntropy",
    "nll": f"{__name__}.losses:NegativeLogLikelihood",
    "bce_with_logits": f"{__name__}.losses:BinaryCrossEntropy",
    "bce": "torch.nn:BCELoss",
    "mse": "torch.nn:MSELoss",
    "l1": "torch.nn:L1Loss",
    "huber": "torch.nn:HuberLoss",
}
_SCHEDULES = ("Exponential", "Step", "Cosine")


@fedctl.hookimpl
def register(registry: "fedctl.Registry") -> None:
    registry.add("trainer", "supervised", f"{__name__}.trainer:Supervised")
    for optimizer in _OPTIMIZERS:
        registry.add("optimizer", optimizer.lower(), f"torch.optim:{optimizer}")
    for name, loss in _LOSSES.items():
        registry.add("loss", name, loss)
    for schedule in _SCHEDULES:
        registry.add("schedule", schedule.lower(), f"{__name__}.schedules:{schedule}")
