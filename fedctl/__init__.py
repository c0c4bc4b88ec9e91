"""fedctl: a plugin-based federated-learning controller.

The public names are the ones imported below. They load on first use, so that ``fedctl --help`` never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedctl.aggregation import Aggregator as Aggregator
    from fedctl.aggregation import WeightedMean as WeightedMean
    from fedctl.api import resume as resume
    from fedctl.api import run as run
    from fedctl.backlog import Backlog as Backlog
    from fedctl.client.link import ScriptLink as ScriptLink
    from fedctl.components import ClientCount as ClientCount
    from fedctl.components import Component as Component
    from fedctl.components import InputPath as InputPath
    from fedctl.components import Kind as Kind
    from fedctl.conditions import IdleClients as IdleClients
    from fedctl.controller import ModelController as ModelController
    from fedctl.data import Examples as Examples
    from fedctl.data import iid as iid
    from fedctl.discounted import DiscountedMean as DiscountedMean
    from fedctl.document import differences as differences
    from fedctl.document import parse_settings as parse_settings
    from fedctl.embedding.engine import Engine as Engine
    from fedctl.embedding.job import Job as Job
    from fedctl.embedding.job import current_job as current_job
    from fedctl.embedding.limits import Limits as Limits
    from fedctl.embedding.stream import EventStream as EventStream
    from fedctl.errors import JobCancelledError as JobCancelledError
    from fedctl.errors import JobError as JobError
    from fedctl.errors import Problem as Problem
    from fedctl.errors import SpecError as SpecError
    from fedctl.errors import check_non_negative_int as check_non_negative_int
    from fedctl.errors import missing_extra as missing_extra
    from fedctl.errors import suggestion as suggestion
    from fedctl.events import Event as Event
    from fedctl.executor import Executor as Executor
    from fedctl.executor import ExecutorContext as ExecutorContext
    from fedctl.filtering import FilteredReply as FilteredReply
    from fedctl.filtering import FilteredUpdate as FilteredUpdate
    from fedctl.gossip.buffer import GossipBuffer as GossipBuffer
    from fedctl.gossip.swarm import Swarm as Swarm
    from fedctl.gossip.topology import Topology as Topology
    from fedctl.hookspecs import hookimpl as hookimpl
    from fedctl.jobcode import JobCode as JobCode
    from fedctl.jobcode import import_path as import_path
    from fedctl.layout import Layout as Layout
    from fedctl.layout import Role as Role
    from fedctl.local.arena import Arena as Arena
    from fedctl.local.executor import LocalExecutor as LocalExecutor
    from fedctl.local.window import Station as Station
    from fedctl.memory import cleanup_memory as cleanup_memory
    from fedctl.memory import keep_freed_memory as keep_freed_memory
    from fedctl.metrics import MetricsMean as MetricsMean
    from fedctl.model import FLModel as FLModel
    from fedctl.model import ParamsType as ParamsType
    from fedctl.params import Params as Params
    from fedctl.participant import Client as Client
    from fedctl.participant import Shard as Shard
    from fedctl.personal import has_local_tensors as has_local_tensors
    from fedctl.personal import local_tensors as local_tensors
    from fedctl.personal import store_local_tensors as store_local_tensors
    from fedctl.plan import Plan as Plan
    from fedctl.plan import make_plan as make_plan
    from fedctl.policy import Policy as Policy
    from fedctl.population import ClientInfo as ClientInfo
    from fedctl.population import Population as Population
    from fedctl.population import Roster as Roster
    from fedctl.registry import Registry as Registry
    from fedctl.registry import hooks_of as hooks_of
    from fedctl.results import Result as Result
    from fedctl.rundir import write_atomically as write_atomically
    from fedctl.runtime import Runtime as Runtime
    from fedctl.runtime import describe_error as describe_error
    from fedctl.shipping import ship as ship
    from fedctl.shipping import unship as unship
    from fedctl.site_rules import Refusal as Refusal
    from fedctl.site_rules import SiteRules as SiteRules
    from fedctl.spec import EDITION as EDITION
    from fedctl.spec import JobSpec as JobSpec
    from fedctl.store import Allocator as Allocator
    from fedctl.store import Store as Store
    from fedctl.store import allocator_for as allocator_for
    from fedctl.tasks import SCORE as SCORE
    from fedctl.tasks import Outcome as Outcome
    from fedctl.tasks import Setup as Setup
    from fedctl.tasks import Task as Task
    from fedctl.updates import checked_result as checked_result
    from fedctl.values import decode_value as decode_value
    from fedctl.values import encode_value as encode_value
    from fedctl.values import from_tensors as from_tensors
    from fedctl.values import to_tensors as to_tensors
    from fedctl.work import Work as Work
    from fedctl.workload import Workload as Workload
    from fedctl.workload import derive_seed as derive_seed

_MODULES = {
    "aggregation": "Aggregator WeightedMean",
    "api": "resume run",
    "backlog": "Backlog",
    "client.link": "ScriptLink",
    "components": "ClientCount Component InputPath Kind",
    "conditions": "IdleClients",
    "controller": "ModelController",
    "data": "Examples iid",
    "discounted": "DiscountedMean",
    "document": "differences parse_settings",
    "embedding.engine": "Engine",
    "embedding.job": "Job current_job",
    "embedding.limits": "Limits",
    "embedding.stream": "EventStream",
    "errors": "JobCancelledError JobError Problem SpecError check_non_negative_int missing_extra suggestion",
    "events": "Event",
    "executor": "Executor ExecutorContext",
    "filtering": "FilteredReply FilteredUpdate",
    "gossip.buffer": "GossipBuffer",
    "gossip.swarm": "Swarm",
    "gossip.topology": "Topology",
    "hookspecs": "hookimpl",
    "jobcode": "JobCode import_path",
    "layout": "Layout Role",
    "local.arena": "Arena",
    "local.executor": "LocalExecutor",
    "local.window": "Station",
    "memory": "cleanup_memory keep_freed_memory",
    "metrics": "MetricsMean",
    "model": "FLModel ParamsType",
    "params": "Params",
    "participant": "Client Shard",
    "personal": "has_local_tensors local_tensors store_local_tensors",
    "plan": "Plan make_plan",
    "policy": "Policy",
    "population": "ClientInfo Population Roster",
    "registry": "Registry hooks_of",
    "results": "Result",
    "rundir": "write_atomically",
    "runtime": "Runtime describe_error",
    "shipping": "ship unship",
    "site_rules": "Refusal SiteRules",
    "spec": "EDITION JobSpec",
    "store": "Allocator Store allocator_for",
    "tasks": "Outcome SCORE Setup Task",
    "updates": "checked_result",
    "values": "decode_value encode_value from_tensors to_tensors",
    "work": "Work",
    "workload": "Workload derive_seed",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name in ("client", "testing"):
            return importlib.import_module(f"fedctl.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'fedctl' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"fedctl.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
