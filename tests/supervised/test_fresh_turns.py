"""A turn gives what a newly built module would, with nothing left by the client before."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from plain_pytorch import (
    assert_weights,
    average,
    batches,
    cross_entropy,
    fedavg,
    fresh,
    integers,
    normal,
    run,
    seeded,
    sgd,
    split,
)
from torch import nn
from torch.nn.utils import parametrize, prune

import fedctl
from fedctl import FLModel
from fedctl_plugins.supervised.trainer import Supervised

X, Y = normal(24, 5), integers(3, 24)
SHARDS = split((X, Y), 8, 12, 4)


class ShrinksInTrain(nn.Linear):
    def train(self, mode=True):
        if mode:
            self.weight.data.mul_(0.9)
        return super().train(mode)


class KeepsNormInEval(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs))

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


class Anchored(nn.Linear):
    """Remembers the weights that it was given."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.anchor = 0
        self.register_load_state_dict_post_hook(Anchored.remember)

    def remember(self, _):
        self.anchor = self.weight.detach().clone()

    def forward(self, x):
        return F.linear(x, 2 * self.weight - self.anchor, self.bias)


class ClampsWhatItLoads(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_load_state_dict_pre_hook(ClampsWhatItLoads.clamp)

    def clamp(self, state, prefix, *_):
        state[prefix + "weight"] = state[prefix + "weight"].clamp(-0.2, 0.2)


class OwnLoading(nn.Linear):
    def load_state_dict(self, state):
        return super().load_state_dict({name: 0.5 * tensor for name, tensor in state.items()})


class CountsInExtraState(nn.Linear):
    seen = 0.0

    def forward(self, x):
        self.seen += len(x) * self.training
        return super().forward(x) / (1 + 0.1 * self.seen)

    def get_extra_state(self):
        return torch.tensor(self.seen, dtype=torch.float64)

    def set_extra_state(self, state):
        self.seen = state.item()


class WarmsUp(nn.Linear):
    """Counts its steps outside its state_dict, in three ways."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.steps = 0
        self.sizes = []
        self.register_buffer("total", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.steps += 1
        self.sizes.append(len(x))
        self.total += 1
        return super().forward(x) * (self.steps + len(self.sizes) + self.total.item()) / 10


OWN_CODE = [ShrinksInTrain, KeepsNormInEval, Anchored, ClampsWhatItLoads, OwnLoading, CountsInExtraState, WarmsUp]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("layer", OWN_CODE)
def test_a_modules_own_code_runs_in_every_turn(layer, is_nested):
    model = seeded(lambda: nn.Sequential(layer(5, 3)) if is_nested else layer(5, 3))
    assert_weights(run(model, SHARDS, (X, Y), rounds=3, batch_size=4), fedavg(model, SHARDS, rounds=3))


def test_extra_state_follows_the_model_across_workers():
    model = seeded(lambda: CountsInExtraState(5, 3))
    assert_weights(run(model, SHARDS, rounds=3, batch_size=4, workers=2), fedavg(model, SHARDS, rounds=3))


def test_the_test_set_is_scored_with_the_extra_state():
    model = seeded(lambda: CountsInExtraState(5, 3))
    module = fresh(model, fedavg(model, SHARDS, rounds=2)).eval()
    result = run(model, SHARDS, (X, Y), rounds=2, batch_size=4)
    assert result.metrics["test_loss"] == pytest.approx(cross_entropy(module, X, Y).item(), rel=1e-11)


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


def count_on(owner, layer):
    owner.visits = getattr(owner, "visits", 0) + 1
    layer.weight.data.div_(owner.visits)


def halve_gradient(parameter):
    parameter.grad.mul_(0.5)


MARKS = {
    "attribute of a layer": lambda net: count_on(net[0], net[0]),
    "attribute of a parameter": lambda net: count_on(net[0].weight, net[0]),
    "forward hook": lambda net: net[0].register_forward_hook(lambda _, __, output: 0.5 * output),
    "forward pre-hook": lambda net: net.register_forward_pre_hook(lambda _, inputs: 0.5 * inputs[0]),
    "backward hook": lambda net: net[1].register_full_backward_hook(lambda _, inputs, __: (0.5 * inputs[0],)),
    "gradient hook": lambda net: net[0].weight.register_hook(lambda gradient: 0.5 * gradient),
    "accumulation hook": lambda net: net[0].weight.register_post_accumulate_grad_hook(halve_gradient),
    "wrapped forward": lambda net: setattr(net, "forward", lambda x, inner=net.forward: 0.5 * inner(x)),
    "added layer": lambda net: net.append(nn.Tanh()),
    "replaced parameter": lambda net: setattr(net[0], "bias", nn.Parameter(0.5 * net[0].bias.detach())),
}
small_net = seeded(lambda: nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3)))


@pytest.mark.parametrize("name", MARKS)
def test_what_a_library_leaves_on_the_module_does_not_reach_the_next_client(name):
    class Marking(Supervised):
        def train(self, model, client):
            MARKS[name](client.module)
            return super().train(model, client)

    def train(module, shard):
        MARKS[name](module)
        sgd(module, shard)

    result = run(small_net, SHARDS, rounds=2, batch_size=4, type=Marking)
    assert_weights(result, fedavg(small_net, SHARDS, rounds=2, train=train))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda net: prune.l1_unstructured(net[0], "weight", 0.5),
        lambda net: parametrize.register_parametrization(net[0], "weight", Doubling()),
        lambda net: net.requires_grad_(False),
        lambda net: net.half(),
        lambda net: net(X).sum().backward(),
        lambda net: net[0].weight.data.resize_(2),
    ],
    ids=["pruned", "parametrized", "frozen", "halved", "gradients", "resized"],
)
def test_what_a_client_does_to_the_module_after_training_is_undone(spoil):
    class Spoiling(Supervised):
        def train(self, model, client):
            assert all(parameter.grad is None for parameter in client.module.parameters())
            result = super().train(model, client)
            spoil(client.module)
            return result

    result = run(small_net, SHARDS, rounds=2, batch_size=4, type=Spoiling)
    assert_weights(result, fedavg(small_net, SHARDS, rounds=2))


def test_the_hooks_that_a_module_was_built_with_keep_their_order():
    def model():
        net = small_net()
        net[0].register_forward_hook(lambda _, __, output: output + 1)
        net[0].register_forward_hook(lambda _, __, output: output * 2, prepend=True)
        return net

    class Watching(Supervised):
        def train(self, model, client):
            client.module[0].register_forward_hook(lambda *_: None)
            return super().train(model, client)

    assert_weights(run(model, SHARDS, batch_size=4, type=Watching), fedavg(model, SHARDS))


def with_local_tensors(model, shards, names, rounds):
    """The server's state, and each client's own model."""
    state = model().state_dict()
    own = [{} for _ in shards]
    for _ in range(rounds):
        modules = [fresh(model, state | tensors) for tensors in own]
        for module, shard in zip(modules, shards, strict=True):
            sgd(module, shard)
        trained = [module.state_dict() for module in modules]
        own = [{name: tensors[name] for name in names} for tensors in trained]
        state = average(trained, shards) | {name: state[name] for name in names}
    return state, [fresh(model, state | tensors) for tensors in own]


class ScoresItsModule(Supervised):
    def evaluate(self, model, client):
        return FLModel(metrics={client.name: cross_entropy(client.module, X, Y).item()}, num_samples=1)


@pytest.mark.parametrize("cohort", [1, 3])
def test_a_subclass_evaluates_with_the_clients_own_layers(cohort):
    options = {"type": ScoresItsModule, "local_keys": ["1.*"], "cohort": cohort}
    result = run(small_net, SHARDS, (X, Y), rounds=3, batch_size=4, **options)
    state, modules = with_local_tensors(small_net, SHARDS, ["1.weight", "1.bias"], rounds=3)
    assert_weights(result, state)
    for number, module in enumerate(modules, 1):
        assert result.metrics[f"test_site-{number}"] == pytest.approx(cross_entropy(module, X, Y).item(), rel=1e-11)


def tied():
    net = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4), nn.Linear(4, 3, bias=False))
    net[2].weight = net[0].weight
    return net


def tied_by_memory():
    net = tied().double()
    net[2].weight = nn.Parameter(net[0].weight.detach())
    return net


@pytest.mark.parametrize("cohort", [1, 3])
@pytest.mark.parametrize("key", ["0.weight", "2.weight"])
@pytest.mark.parametrize("build", [tied, tied_by_memory])
def test_either_name_keeps_a_tied_tensor_local(build, key, cohort):
    model, shards = seeded(build), split((integers(3, 24, seed=5), Y), 8, 12, 4)
    result = run(model, shards, rounds=3, batch_size=4, local_keys=[key], cohort=cohort)
    assert_weights(result, with_local_tensors(model, shards, ["0.weight", "2.weight"], rounds=3)[0])


TOKEN_SHARDS = split((integers(30, 24, 2), Y), 8, 12, 4)


def bag(sparse):
    return seeded(lambda: nn.Sequential(nn.EmbeddingBag(30, 4, sparse=sparse), nn.Linear(4, 3)))


def proximal_sgd(module, shard):
    start = [parameter.detach().clone() for parameter in module.parameters()]

    def loss(module, x, y):
        distance = sum((now - then).square().sum() for now, then in zip(module.parameters(), start, strict=True))
        return cross_entropy(module, x, y) + 0.5 / 2 * distance

    sgd(module, shard, loss)


def test_sparse_embeddings_under_fedprox():
    result = run(bag(True), TOKEN_SHARDS, rounds=2, batch_size=4, proximal_mu=0.5)
    assert_weights(result, fedavg(bag(False), TOKEN_SHARDS, rounds=2, train=proximal_sgd))


@pytest.mark.parametrize(
    "options",
    [
        {"workflow": "scaffold"},
        {"workflow": "scaffold", "optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.5}},
        {"clip_grad_norm": 0.1},
        {"optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.5}},
    ],
    ids=["scaffold", "scaffold with momentum", "clipping", "momentum"],
)
def test_sparse_embeddings_train_as_dense_ones_do(options):
    sparse = run(bag(sparse=True), TOKEN_SHARDS, rounds=3, batch_size=4, **options)
    dense = run(bag(sparse=False), TOKEN_SHARDS, rounds=3, batch_size=4, **options)
    assert_weights(sparse, dense.model.params.read())


@pytest.mark.parametrize("options", [{"proximal_mu": 0.5}, {"clip_grad_norm": 0.1}])
def test_an_optimizer_for_sparse_gradients_still_gets_them(options):
    model = seeded(lambda: nn.EmbeddingBag(30, 3, sparse=True))

    def train(module, shard):
        start = module.weight.detach().clone()
        optimizer = torch.optim.SparseAdam(module.parameters(), lr=0.1)
        for batch in batches(shard, 4):
            optimizer.zero_grad()
            cross_entropy(module, *batch).backward()
            pull = options.get("proximal_mu", 0) * (module.weight.detach() - start)
            module.weight.grad = module.weight.grad.to_dense() + pull
            nn.utils.clip_grad_norm_(module.weight, options.get("clip_grad_norm", torch.inf))
            module.weight.grad = module.weight.grad.to_sparse(1)
            optimizer.step()

    optimizer = {"type": "torch.optim:SparseAdam", "lr": 0.1}
    result = run(model, TOKEN_SHARDS, batch_size=4, optimizer=optimizer, **options)
    assert_weights(result, fedavg(model, TOKEN_SHARDS, train=train))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 3)])

    def forward(self, x):
        return self.heads[int(x[0, 0] > 0)](x)


class BothBranches(Branching):
    """The same function, in which the branch that is not taken gets a gradient of zero."""

    def forward(self, x):
        return super().forward(x) + 0 * sum(head(x) for head in self.heads)


@pytest.mark.parametrize("options", [{"proximal_mu": 0.5}, {"workflow": "scaffold"}])
def test_fedprox_and_scaffold_move_the_weights_that_a_batch_does_not_use(options):
    result = run(seeded(Branching), SHARDS, rounds=3, batch_size=2, **options)
    assert_weights(result, run(seeded(BothBranches), SHARDS, rounds=3, batch_size=2, **options).model.params.read())


def quantized(version):
    torch.manual_seed(0)
    quantization = torch.ao.quantization
    net = nn.Sequential(quantization.QuantStub(), nn.Linear(5, 3), quantization.DeQuantStub())
    net.qconfig = quantization.get_default_qat_qconfig("x86", version)
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated its own defaults
        return quantization.prepare_qat(net)


FLOAT32_SHARDS = split((X.float(), Y), 8, 12, 4)


@pytest.mark.parametrize("model", [lambda: quantized(0), lambda: quantized(1)], ids=["unfused", "fused"])
def test_observers_that_size_their_buffers_on_first_use_train_as_in_pytorch(model):
    result = run(model, FLOAT32_SHARDS, rounds=2, batch_size=4)
    assert_weights(result, fedavg(model, FLOAT32_SHARDS, rounds=2), 1e-5)


class SizedOnFirstUse(nn.Linear):
    def __init__(self, before):
        super().__init__(5, 3)
        self.register_buffer("centre", before)

    def forward(self, x):
        if self.centre is None or self.centre.shape != (5,):
            self.centre = x.mean(0)
        return super().forward(x - self.centre)


@pytest.mark.parametrize("before", [torch.empty(0), torch.zeros(()), None])
def test_any_other_buffer_that_changes_shape_is_named_without_a_traceback(before):
    with pytest.raises(fedctl.JobError, match=r"'centre'.*run one batch") as caught:
        run(lambda: SizedOnFirstUse(before), FLOAT32_SHARDS, batch_size=4)
    assert "Traceback" not in str(caught.value)


def test_such_a_buffer_trains_once_a_batch_has_been_run():
    def build():
        module = SizedOnFirstUse(None)
        module(X.float())
        return module

    assert_weights(run(seeded(build), SHARDS, rounds=2, batch_size=4), fedavg(seeded(build), SHARDS, rounds=2))
