"""Which rows a client gets: from a list, beside an override, and for its holdout."""

from pathlib import Path

import pytest
import torch
from data_kit import examples_by_client, numbered, rows_by_client
from torch.utils.data import Subset, TensorDataset

import fedctl
from support import digits_job, job, trainer

SITES = {"annex": 0, "north": 100, "south": 200, "site-2": 300}


def by_name(names: list[str]):
    return {"train": {name: numbered(50, SITES[name]) for name in names}}


def in_order(names: list[str]):
    return [numbered(50, SITES[name]) for name in names]


def each_its_own(names):
    config = {name: {"data": {"type": numbered, "size": 50, "first": SITES[name], "holdout": 0.3}} for name in names}
    return {"clients": {"names": names, "config": config}}


def from_loader(loader):
    return lambda names: {"clients": {"names": names}, "data": {"type": loader, "names": names, "holdout": 0.3}}


@pytest.mark.parametrize("sections", [from_loader(by_name), from_loader(in_order), each_its_own])
def test_a_site_keeps_its_held_out_rows_when_another_is_added_ahead(sections):
    before = rows_by_client(held_out=True, **sections(["north", "south", "site-2"]))
    after = rows_by_client(held_out=True, **sections(["annex", "site-2", "south", "north"]))
    assert len(after.pop("annex")) == 15
    assert after == before


def test_clients_with_the_usual_names_hold_out_the_same_rows_in_both_editions():
    data = {"type": numbered, "holdout": 0.3}
    assert rows_by_client(held_out=True, data=data) == rows_by_client(held_out=True, data=data, edition=1)


@pytest.mark.parametrize(
    "example",
    [
        lambda number: (torch.ones(2), number),
        lambda number: [torch.ones(2), number],
        lambda number: {"nodes": torch.ones(number + 1, 2)},
    ],
    ids=["tuples", "lists", "dicts"],
)
@pytest.mark.parametrize("sizes", [[4, 7], [3, 3], [5, 0, 1]], ids=str)
def test_a_plain_list_for_each_client_is_that_clients_data(example, sizes):
    def load():
        return [[example(number) for number in range(size)] for size in sizes]

    seen = examples_by_client(clients={"count": len(sizes)}, data=load)
    assert [len(seen.get(f"site-{number + 1}", ())) for number in range(len(sizes))] == sizes


@pytest.mark.parametrize("example", [tuple, list])
@pytest.mark.parametrize("size", [2, 10])
def test_a_list_of_examples_is_shared_out(example, size):
    rows = rows_by_client(data=lambda: [example((torch.tensor([float(number)]), 0)) for number in range(size)])
    assert [len(own) for own in rows.values()] == [size // 2] * 2
    assert sorted(rows["site-1"] + rows["site-2"]) == list(range(size))


@pytest.mark.parametrize(
    "lists",
    [[[1, 2, 3], [4, 5]], [[torch.ones(2)] * 3] * 2, [[(torch.ones(2), 0)] * 9] * 3],
    ids=["numbers", "tensors", "miscounted"],
)
def test_lists_that_could_be_clients_or_examples_are_refused(lists):
    with pytest.raises(fedctl.SpecError, match="could be one example or a client's examples"):
        examples_by_client(data=lambda: lists)
    wrapped = examples_by_client(data=lambda: Subset(lists, range(len(lists))))
    assert sum(map(len, wrapped.values())) == len(lists)


def overriding(**changes):
    return {"count": 3, "config": {"site-2": {"data": changes}}}


@pytest.mark.parametrize("partition", [None, "iid", {"type": "dirichlet", "alpha": 1.0}], ids=str)
@pytest.mark.parametrize("holdout", [0.0, 0.25])
def test_a_client_that_flips_its_labels_keeps_its_own_rows(partition, holdout):
    data = {"type": numbered, "partition": partition, "holdout": holdout}
    assert rows_by_client(clients=overriding(flip=True), data=data) == rows_by_client(clients={"count": 3}, data=data)
    for name, examples in examples_by_client(clients=overriding(flip=True), data=data).items():
        assert {int(number + label) % 2 for number, label in examples} == {name == "site-2"}


def test_clients_that_all_override_an_option_still_share_the_rows():
    config = {f"site-{number}": {"data": {"flip": number == 1}} for number in (1, 2, 3)}
    expected = rows_by_client(clients={"count": 3}, data=numbered)
    assert rows_by_client(clients={"count": 3, "config": config}, data=numbered) == expected


def test_a_client_that_changes_its_holdout_divides_its_own_share():
    share = rows_by_client(clients={"count": 3}, data=numbered)["site-2"]
    sections = {"clients": overriding(holdout=0.5), "data": numbered}
    train, test = (rows_by_client(held_out, **sections)["site-2"] for held_out in (False, True))
    assert len(test) == 10
    assert sorted(train + test) == share


def test_an_override_of_the_inputs_keeps_the_share_of_the_partition():
    def scaled(scale: int = 1):
        inputs, labels = numbered().tensors
        return TensorDataset(inputs * scale, labels)

    data = {"type": scaled, "partition": "dirichlet"}
    share = rows_by_client(clients={"count": 3}, data=data)["site-2"]
    assert rows_by_client(clients=overriding(scale=10), data=data)["site-2"] == [10 * row for row in share]


def test_a_client_that_names_its_own_file_gets_all_of_it():
    def load(path: Path):
        return numbered(30, int(path.read_text()))

    Path("common").write_text("0")
    Path("own").write_text("500")
    rows = rows_by_client(clients=overriding(path="own"), data={"type": load, "path": "common", "partition": "iid"})
    assert rows["site-2"] == list(range(500, 530))
    assert len(rows["site-1"]) == 10


@pytest.mark.parametrize("changes", [{"size": 7}, {"first": 101}], ids=str)
def test_an_override_that_may_be_other_data_must_say_so(changes):
    with pytest.raises(fedctl.SpecError, match=r"clients\.config\.site-2\.data.*takes_share"):
        rows_by_client(clients=overriding(**changes), data=numbered)
    rows = rows_by_client(clients=overriding(**changes, takes_share=False), data=numbered)
    assert len(rows["site-2"]) == changes.get("size", 60)


def test_a_client_can_take_its_share_of_other_rows():
    share = rows_by_client(clients={"count": 3}, data=numbered)["site-2"]
    rows = rows_by_client(clients=overriding(first=101, takes_share=True), data=numbered)
    assert rows["site-2"] == [101 + row for row in share]


def test_a_partition_for_one_client_is_refused():
    with pytest.raises(fedctl.SpecError, match="rows that others have"):
        rows_by_client(clients=overriding(partition="dirichlet"), data=numbered)


@pytest.mark.parametrize(
    "settings",
    [{"model": {"type": "mlp", "sizes": [64, 10]}}, {"model": {"sizes": [64, 10]}}, {"filters": ["top_k"]}],
    ids=str,
)
@pytest.mark.parametrize("own_code", [False, True])
def test_a_section_that_cannot_differ_by_client_is_refused(settings, own_code):
    spec = digits_job(clients={"count": 2, "config": {"site-2": settings}})
    if own_code:
        spec["trainer"] = trainer(lambda model, client: model)
    with pytest.raises(fedctl.SpecError) as refusal:
        fedctl.make_plan(spec)
    assert [path for path, _ in refusal.value.errors] == [f"clients.config.site-2.{next(iter(settings))}"]


def test_a_trainer_of_ones_own_may_read_a_setting_called_model():
    def train(model, client):
        seen.append(client.config.get("model"))
        return model

    seen = []
    fedctl.run(job(clients={"count": 2, "config": {"site-2": {"model": "large"}}}, trainer=trainer(train)))
    assert seen[:2] == [None, "large"]
