import pytest
import torch
from async_kit import Mixed, MovesEverything, sent, times

import fedctl
from fedctl import DiscountedMean, FLModel
from support import events, job, trainer

MANNERS = ["after_receiving", "after_aggregating"]


def fedbuff(clients, sections=None, **options):
    clients = {"count": len(clients), "reply_delay": clients} if isinstance(clients, list) else clients
    return fedctl.run(job(workflow={"type": "fedbuff", **options}, clients=clients, **sections or {}))


def test_a_late_update_counts_once_with_its_true_staleness():
    run = fedbuff([1, 3.5], num_rounds=4, min_received_num=1)
    assert run.model.params["w"].item() == 3 + 1 / (1 + 3)


def test_an_update_beyond_the_toleration_is_dropped():
    run = fedbuff([1, 3.5], num_rounds=4, min_received_num=1, staleness_toleration=2)
    assert (run.model.params["w"].item(), times(run)) == (4, [1, 2, 3, 4])


def test_an_arrival_at_the_deadline_belongs_to_the_next_round():
    run = fedbuff([1, 2], num_rounds=2, time_budget=2, broadcast_manner="after_aggregating")
    assert times(run) == [2, 4]
    assert sent(run) == [(0, "site-1"), (0, "site-2"), (2, "site-1")]
    assert run.model.params["w"].item() == 1 + (1 + 1 / 2) / 2


@pytest.mark.parametrize("delays", [[0, 0], [0, 0.75]])
def test_replies_that_take_no_time_do_not_stop_the_clock(delays):
    assert times(fedbuff(delays, num_rounds=3, time_budget=2)) == [2, 4, 6]


@pytest.mark.parametrize("manner", MANNERS)
@pytest.mark.parametrize("trigger", [{"min_received_num": 5}, {"time_budget": 2.5}])
def test_a_buffer_larger_than_the_concurrency_fills_although_a_client_always_fails(manner, trigger):
    def train(model, client):
        assert client.index != 0
        return model

    clients = {"count": 3, "reply_delay": 1, "on_error": "skip", "dropout": 0.3}
    run = fedbuff(clients, {"trainer": trainer(train)}, num_rounds=6, concurrency=2, broadcast_manner=manner, **trigger)
    assert len(run.history) == 6
    assert events(run.path, "task_failed") and events(run.path, "task_lost")


def test_a_round_whose_late_updates_are_all_dropped_asks_again():
    options = {"min_received_num": 3, "staleness_toleration": 0, "broadcast_manner": "after_aggregating"}
    assert len(fedbuff({"count": 4, "reply_delay": "pareto", "dropout": 0.4}, num_rounds=20, **options).history) == 20


def test_overselection_starts_as_many_as_are_idle():
    run = fedbuff([1, 1, 9], num_rounds=3, overselection=True, broadcast_manner="after_aggregating")
    assert [time for time, _ in sent(run)] == [0, 0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("ignore_weight", [False, True])
def test_a_client_without_examples_neither_counts_nor_fills_the_buffer(ignore_weight):
    def train(model, client):
        return FLModel("DIFF", {"w": [[100.0], [1.0]][client.index]}, num_samples=client.index)

    run = fedbuff([1, 1], {"trainer": trainer(train)}, num_rounds=1, ignore_weight=ignore_weight)
    assert (run.model.params["w"].item(), times(run)) == (1, [2])


def test_only_weights_are_extrapolated_by_the_server_rate():
    params = fedbuff([1, 1], {"model": Mixed, "trainer": MovesEverything}, num_rounds=1, server_lr=3).model.params
    assert {name: tensor.item() for name, tensor in params.items()} == pytest.approx(
        {"w": 3, "half_w": 3, "frozen": 0.3, "mean": 2, "count": 11}
    )
    assert (params["half_w"].dtype, params["count"].dtype) == (torch.float16, torch.int64)


def test_the_server_optimizer_gets_the_scaled_update():
    momentum = {"type": "momentum", "momentum": 0.5}
    run = fedbuff([1], num_rounds=3, min_received_num=1, server_lr=2, server_optimizer=momentum)
    assert run.model.params["w"].item() == 2 + 3 + 3.5


def test_the_aggregator_serves_a_workflow_of_ones_own():
    class Own(fedctl.ModelController):
        def run(self):
            model, mean = self.load_model(), DiscountedMean()
            assert mean.result().params is None
            self.send_model_and_wait(data=model, aggregator=mean)
            model.params += mean.result().params
            self.save_model(model)

    assert fedctl.run(job(workflow=Own)).model.params["w"].item() == 1


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (FLModel("DIFF", {"w": [1.0, 2.0]}), "shape"),
        (FLModel("DIFF", {"w": [1.0]}, staleness=-1), "staleness of -1"),
        (FLModel("FULL", {"w": [1.0]}), "a task's result or a DIFF"),
    ],
)
def test_the_aggregator_refuses_a_bad_update_and_keeps_its_sum(bad, message):
    mean = DiscountedMean()
    mean.add(FLModel("DIFF", {"w": [3.0]}))
    with pytest.raises(ValueError, match=message):
        mean.add(bad)
    assert (mean.count, mean.result().params["w"].item()) == (1, 3)
