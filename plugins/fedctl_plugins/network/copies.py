"""Reads a job as a site or ``provision`` sees it: over the network, whichever executor its file names."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedctl import Component, Plan, Problem, Refusal, SpecError, Workload, hooks_of, make_plan, suggestion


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
    """The job as this site runs it. Raises SpecError if it is not one that a site can run."""
    plan = _plan(job, settings)
    if problems := list(_site_problems(plan, site)):
        plan.close()
        raise SpecError(problems)
    _apply_data_settings(plan.workload, settings, site)
    return plan


def _site_problems(plan: Plan, site: str) -> Iterator[Problem]:
    names = plan.workload.names
    if site not in names:
        hint = suggestion(site, names[:30])
        yield Problem("clients", f"the kit is that of {site!r}, which is not a client of this job{hint}")
    for written, plugin in zip(plan.document["plugins"], plan.plugins, strict=False):
        if hooks := sorted(hooks_of(plugin).keys() - {"register"}):
            reason = f"{written['type']!r} has the hook {hooks[0]!r}, which runs only at the server"
            advice = "leave it out of the site's copy of the job, as with --set 'plugins=[]'"
            yield Problem("plugins", f"{Refusal('plugins', reason)}; {advice}")


def _apply_data_settings(workload: Workload, settings: Mapping[str, Any], site: str) -> None:
    """What a site sets in ``data`` also overrides its entry in ``clients.config``."""
    changed = {path.split(".")[1] for path in settings if path.startswith("data.")}
    own = workload.own_data.get(site)
    if workload.data and own and own.loader.target is workload.data.loader.target:
        options = {name: value for name, value in workload.data.loader.options.items() if name in changed}
        loader = Component(own.loader.target, **{**own.loader.options, **options})
        workload.own_data[site] = own._replace(loader=loader)


def with_all_its_data(workload: Workload, site: str) -> Workload:
    """The workload in which a site's data is its own, whole, and not a dataset to share out."""
    source = workload.own_data.get(site) or workload.data
    if source is None:
        return workload
    return dataclasses.replace(workload, data=None, own_data={site: type(source)(source.loader, None, source.holdout)})
