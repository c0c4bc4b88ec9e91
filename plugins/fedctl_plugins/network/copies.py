"""Reads a job as a site or ``provision`` sees it: over the network, whichever executor its file names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedctl import Component, Plan, Problem, SpecError, make_plan, suggestion


def _plan(job: Path, settings: Mapping[str, Any]) -> Plan:
    settings = {**settings, "executor.type": "network"}
    try:
        return make_plan(job, settings)
    except SpecError as error:
        if all(problem.path != "model.weights" for problem in error.errors):
            raise
    return make_plan(job, {**settings, "model.weights": None})  # the server sends them


def client_names(job: Path, settings: Mapping[str, Any]) -> Any:
    plan = _plan(job, settings)
    plan.close()
    return plan.workload.names


def site_plan(job: Path, settings: Mapping[str, Any], site: str) -> Plan:
    """Data that a site names with ``--set`` is its own, as if ``clients.config`` had named it: it is not shared out."""
    plan = _plan(job, settings)
    workload = plan.workload
    if site not in workload.names:
        plan.close()
        hint = suggestion(site, workload.names[:30])
        raise SpecError([Problem("clients", f"the kit is that of {site!r}, which is not a client of this job{hint}")])
    changed = {path.split(".")[1] for path in settings if path.startswith("data.")}
    if changed and workload.data:
        shared, own = workload.data.loader, workload.own_data.get(site, workload.data)
        options = {name: value for name, value in shared.options.items() if name in changed}
        if own.loader.target is shared.target:
            workload.own_data[site] = own._replace(loader=Component(shared.target, **{**own.loader.options, **options}))
    return plan
