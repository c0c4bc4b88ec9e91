"""The rules by which a real site judges each task and reply, since its server may lie.

A simulation applies the same rules, but only warns. No refusal quotes a value of the site's.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from fedctl.layout import Layout, Role
from fedctl.model import FLModel
from fedctl.params import Params
from fedctl.tasks import SCORE

if TYPE_CHECKING:
    from fedctl.plan import Plan


class Refusal(NamedTuple):
    """A rule that a task or a reply breaks, and how. ``private`` is what only the site may read."""

    rule: str
    reason: str
    private: str = ""

    def __str__(self) -> str:
        return f"refused by the site's rule on {self.rule}: {self.reason}"


class SiteRules:
    """What one copy of a job lets a server ask for. ``layout`` is that of the job's model."""

    def __init__(self, plan: Plan, layout: Layout) -> None:
        workflow = plan.workflow
        self._task_names = _names(workflow.task_names) | (set() if workflow.confidential else {SCORE})
        self._task_extras = _names(workflow.task_extras)
        self._reply_extras = _names(workflow.reply_extras)
        self._overrides = plan.spec.clients.overrides
        trainers = plan.workload.trainer, *plan.workload.own_trainers.values()
        self._is_meta_options = any(getattr(trainer.target, "meta_is_options", False) for trainer in trainers)
        self._has_filters = bool(plan.workload.filters)
        self._layout = layout

    def judge_task(self, name: str, model: FLModel) -> Refusal | None:
        """Why a task may not run, if there is a reason."""
        if name not in self._task_names:
            return Refusal("tasks", f"{name[:80]!r} is not among the workflow's task_names")
        if not (isinstance(model.meta, dict) and isinstance(model.extras, dict)):
            return Refusal("tasks", "its meta and extras must be dicts")
        if not all(map(_is_count, (model.current_round, model.start_round, model.total_rounds))):
            return Refusal("tasks", "its rounds must be whole numbers from 0, since a schedule follows them")
        if reason := next(self._bad_overrides(model.meta.get("trainer") or {}, "", "meta['trainer']"), None):
            return Refusal("overrides", reason)
        if self._is_meta_options and name != SCORE:
            others = {key: value for key, value in model.meta.items() if key != "trainer"}
            if reason := next(self._bad_overrides(others, "", "meta"), None):
                return Refusal("overrides", reason)
        if undeclared := model.extras.keys() - self._task_extras:
            return Refusal("extras", f"{min(map(repr, undeclared))[:80]} is not among the workflow's task_extras")
        if model.params and (reason := next(self._changed_roles(model.params.layout), None)):
            return Refusal("tensors", reason)
        return None

    def judge_reply(self, reply: FLModel, base: Params | None) -> Refusal | None:
        """Why a reply may not leave, if there is a reason. ``base`` is what its task carried."""
        if undeclared := reply.extras.keys() - self._reply_extras:
            reason = "its reply has extras that are not among the workflow's reply_extras"
            return Refusal("extras", reason, private=f"the undeclared key is {min(map(repr, undeclared))[:80]}")
        if base or not reply.params:
            return None
        if self._has_filters:
            return Refusal("filters", "its task had no params, so the filters have no change to act on")
        if any(self._layout.slots[name].fixed for name in self._layout.slots.keys() & reply.params):
            return Refusal("tensors", "its task had no params, and its reply holds local or frozen tensors")
        return None

    def _bad_overrides(self, value: Any, name: str, source: str) -> Iterator[str]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from self._bad_overrides(item, f"{name}.{key}" if name else str(key), source)
        elif name not in self._overrides:
            yield f"{source} changes {name[:80]!r}, which clients.overrides does not list"
        elif not (isinstance(value, int | float) and self._overrides[name][0] <= value <= self._overrides[name][1]):
            yield f"{source} puts {name!r} outside its range in clients.overrides"

    def _changed_roles(self, layout: Layout) -> Iterator[str]:
        """A tensor's role decides whether it travels back, and whether it passes the filters on the way."""
        if layout is self._layout:
            return
        for name, slot in layout.slots.items():
            own = self._layout.slots.get(name)
            if own is None or own.role is slot.role:
                continue
            if own.role is Role.LOCAL:
                yield f"it asks for {name[:80]!r}, which trainer.local_keys keeps at the site"
            elif slot.role is not Role.WEIGHT and own.role is Role.WEIGHT:
                yield f"it calls {name[:80]!r} a {slot.role} tensor, which in the site's model is a weight"


def _is_count(value: Any) -> bool:
    return value is None or (isinstance(value, Integral) and int(value) >= 0)


def _names(declared: Any) -> set[str]:
    """A lone string is one name, and not its letters."""
    return {declared} if isinstance(declared, str) else set(declared)
