"""The most that a host lets one job use."""

import threading
import weakref
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from fedctl.components import Component
from fedctl.errors import Problem, SpecError
from fedctl.local.executor import LocalExecutor
from fedctl.plan import Plan
from fedctl.policy import Policy


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Each holds for one job, and None is no limit.

    Args:
        max_clients: The most clients. A job with more is refused.
        max_workers: The most `executor.workers`. A job that asks for more is refused.
        max_model_bytes: The most bytes of parameters and buffers. A larger model is refused while it is being built.
        max_seconds: The longest run, from its start or resume. The job then fails, and can be resumed.
    """

    max_clients: int | None = None
    max_workers: int | None = None
    max_model_bytes: int | None = None
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if (limit := getattr(self, field.name)) is not None and not limit > 0:
                raise ValueError(f"{field.name} must be more than 0, or None, but is {limit}")

    def impose(self, plan: Plan, policy: Policy, cores: int) -> None:
        """Fit a plan to the host, in ways that leave its bits alone. Raises SpecError if it asks for too much."""
        executor, max_workers, problems = plan.executor, self.max_workers, []
        workers, is_option = getattr(executor, "workers", None), "workers" in plan.document["executor"]
        if isinstance(executor, LocalExecutor) and not (is_option or policy.trusted):
            max_workers = max_workers or cores  # its other options fix the number, so it cannot be lowered
        for path, asked, limit in (
            ("clients.count", plan.spec.clients.count, self.max_clients),
            ("executor.workers" if is_option else "executor", workers, max_workers),
        ):
            if limit is not None and isinstance(asked, int) and asked > limit:
                problems.append(Problem(path, f"asks for {asked}, but this host's limit is {limit}"))
        if problems:
            raise SpecError(problems)
        if isinstance(executor, LocalExecutor) and is_option:
            most = min(cores, self.max_workers or cores)
            # With no worker, a tenant's job would seed the host's generators and could exhaust its memory.
            least = 0 if policy.trusted or "trainer" in policy.objects else 1
            executor.workers = min(max(workers, least), most) if isinstance(workers, int) else most
        elif max_workers is not None and workers == "auto" and hasattr(executor, "max_workers"):
            executor.max_workers = max_workers
        if self.max_model_bytes is not None and plan.workload.model is not None:
            plan.workload.model = _LimitedModel(plan.workload.model, self.max_model_bytes)


class _LimitedModel(Component):
    """A job's model that refuses to be built past a size. To real sites it is still the job's own."""

    def __init__(self, model: Component, limit: int) -> None:
        super().__init__(model.target, **model.options)
        self._limit = limit

    def build(self, *args: Any, **more: Any) -> Any:
        return build_within(Component(self.target, **self.options), self._limit)


def build_within(model: Component, limit: int) -> object:
    """Layers register their tensors before filling them, so a huge model is stopped before it touches its memory."""
    alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
    thread, total = threading.get_ident(), 0

    def count(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        nonlocal total
        if tensor is None or threading.get_ident() != thread or nn.parameter.is_lazy(tensor):
            return
        alive[id(tensor)] = tensor
        total += tensor.nbytes
        if total > limit and (total := sum(held.nbytes for held in alive.values())) > limit:  # some may be gone
            raise SpecError([Problem("model", f"is larger than this host's limit of {limit} bytes")])

    with register_module_parameter_registration_hook(count), register_module_buffer_registration_hook(count):
        module = model.build()
    if isinstance(module, nn.Module):  # copied layers register nothing
        alive.clear()
        total = 0
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            count(module, name, tensor)
    return module
