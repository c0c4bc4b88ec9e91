import gc

import pytest

import fedctl
from fedctl.cohorts import CohortRule
from support import job

WORKFLOWS = [
    {"type": "fedasync", "concurrency": 20},
    {"type": "fedbuff", "concurrency": 20, "min_received_num": 3},
    {"type": "fedcrdt", "num_clients": 20},
]
each_workflow = pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda workflow: workflow["type"])


class CountsModels:
    def __init__(self, *rounds):
        self.rounds, self.counts = rounds, []

    @fedctl.hookimpl
    def save_model(self, controller, model):
        if controller.current_round in self.rounds:
            gc.collect()
            ours = model.params.stores()[0].allocator  # other tests' models may still be alive
            self.counts.append(sum(type(o) is fedctl.Store and o.allocator is ours for o in gc.get_objects()))


def test_the_buffer_holds_no_updates():
    counts = []
    for size in (2, 200):
        workflow = {"type": "fedbuff", "num_rounds": 1, "concurrency": 2, "min_received_num": size}
        fedctl.run(job(workflow=workflow), plugins=[counter := CountsModels(0)])
        counts += counter.counts
    assert 0 < counts[1] <= counts[0]


class ReportsItsCohort:
    cohort_size = 5

    def train_cohort(self, models, clients):
        return [fedctl.FLModel(params=model.params, meta={"cohort": len(models)}) for model in models]


class TwoLanes(fedctl.LocalExecutor):
    cohort_lanes = 2


@each_workflow
@pytest.mark.parametrize(("delay", "least"), [(1, 5), ("lognormal", 3.5)])
def test_cohorts_are_filled_from_the_tasks_in_flight(workflow, delay, least):
    sizes = []

    class Collects:
        @fedctl.hookimpl
        def after_receive(self, result):
            sizes.append(result.meta["cohort"])

    spec = job(
        workflow={**workflow, "num_rounds": 25 if workflow["type"] == "fedcrdt" else 200},
        clients={"count": 100, "reply_delay": delay},
        trainer=ReportsItsCohort,
        executor={"type": TwoLanes, "workers": 0},
    )
    fedctl.run(spec, plugins=[Collects()])
    assert sum(sizes) / len(sizes) >= least


def test_an_uneven_wave_is_trimmed_only_while_more_tasks_can_come():
    rule = CohortRule(size=5, lanes=2, model_bytes=1)
    assert [rule.waves(waiting, 0, True, True)[0].tasks for waiting in (1, 2, 3, 7, 11)] == [1, 2, 2, 6, 10]
    assert rule.waves(7, 0, True, more_coming=False) == [(7, 2)]


def test_a_workflow_with_results_to_read_is_freed_by_half_cohorts():
    rule = CohortRule(size=6, lanes=4, model_bytes=1)
    assert rule.waves(40, 100, needed_now=True, more_coming=True) == [(12, 4), (18, 3)]
