"""Times whole jobs with `cohort: auto` beside `cohort: 1`. Each group takes under a minute.

Unless a case says otherwise, a job has 10 rounds of 10 of 20 clients, in batches of 32.
"""

import argparse
import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import fedctl

HERE = Path(__file__).parent
CLIENTS = 20


def own(name, **options):
    return {"type": f"stacking_models:{name}", **options}


def mlp(*sizes):
    return {"type": "mlp", "sizes": sizes}, own("noise", shape=sizes[:1])


def text(name, vocabulary=2000):
    return own(name, vocabulary=vocabulary), own("words", vocabulary=vocabulary)


GREY, COLOUR = own("noise", shape=[1, 28, 28]), own("noise", shape=[3, 32, 32])
MLP, TABULAR = mlp(784, 200, 200, 10), (own("tabular"), own("noise", shape=[40]))
DIRICHLET = {"data.partition": {"type": "dirichlet", "alpha": 0.3}}
SHORT = {"workflow.num_rounds": 2}
# For each case: the model and its data, each client's examples, and changes to the job.
GROUPS = {
    "vectors": {
        "logistic regression, 90 weights": (mlp(8, 10), 640, {}),
        "MLP with BatchNorm and dropout": (TABULAR, 640, {}),
        "wide MLP, 3.7 million weights": (mlp(784, 2048, 1024, 10), 128, {}),
        "embeddings of 2,000 words": (text("bag"), 640, {}),
        "embeddings of 50,000 words": (text("bag", 50_000), 320, {}),
        "TransformerEncoder": (text("transformer"), 96, {}),
        "GRU": (text("gru"), 160, {}),
        "LSTM, which is not stacked": (text("lstm"), 320, {}),
    },
    "images": {
        "convolutions with BatchNorm": ((own("convnet", norm="batch"), GREY), 128, {}),
        "convolutions with GroupNorm": ((own("convnet", norm="group"), GREY), 128, {}),
        "5x5 convolutions, 1.7 million weights": ((own("fedavg_cnn"), GREY), 64, {}),
        "residual blocks": ((own("resnet"), COLOUR), 64, {}),
    },
    "options": {
        "MLP, plain SGD": (MLP, 640, {}),
        "MLP, Dirichlet shards": (MLP, 640, DIRICHLET),
        "MLP, momentum and weight decay": (
            MLP,
            640,
            {"trainer.optimizer.momentum": 0.9, "trainer.optimizer.weight_decay": 1e-4},
        ),
        "MLP, Adam": (MLP, 640, {"trainer.optimizer": "adam"}),
        "MLP, clipping": (MLP, 640, {"trainer.clip_grad_norm": 1}),
        "MLP, FedProx": (MLP, 640, {"trainer.proximal_mu": 0.1}),
        "MLP, batches of 512": (MLP, 1024, {"trainer.batch_size": 512}),
    },
    "small": {
        "MLP, 2 clients a round": (MLP, 640, {"workflow.num_clients": 2}),
        "MLP, 1 client a round": (MLP, 640, {"workflow.num_clients": 1}),
        "MLP, 2 rounds": (MLP, 640, SHORT),
        "BatchNorm and dropout, Dirichlet shards": (TABULAR, 640, DIRICHLET),
        "BatchNorm and dropout, Dirichlet shards, 2 rounds": (TABULAR, 640, DIRICHLET | SHORT),
        "residual blocks, 2 rounds": ((own("resnet"), COLOUR), 64, SHORT),
        "GRU, Dirichlet shards, 2 rounds": (text("gru"), 160, DIRICHLET | SHORT),
    },
}


def run(parts, examples, settings):
    """The median time between round ends, the whole job's time, and the cohort size."""
    model, data = parts
    job = {
        "base": str(HERE),
        "workflow": {"type": "fedavg", "num_rounds": 10, "num_clients": 10},
        "clients": {"count": CLIENTS},
        "model": model,
        "data": {**data, "rows": CLIENTS * examples},
        "trainer": {"type": "supervised", "optimizer": {"type": "sgd", "lr": 0.01}},
    }
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        result = fedctl.run(job, scratch, settings)
        whole = time.perf_counter() - start
        cohort = json.loads((result.path / "job.json").read_text())["trainer"]["cohort"]
    rounds = [b["elapsed"] - a["elapsed"] for a, b in pairwise(result.history)]
    return statistics.median(rounds), whole, cohort


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    names = parser.parse_args().groups
    run(mlp(8, 10), 32, {})  # pays for the imports
    print("| Case | Cohort | Round, ms | Gain | Job, s | Gain |\n|---|--:|--:|--:|--:|--:|")
    for name in names:
        for label, (parts, examples, settings) in GROUPS[name].items():
            each, whole, cohort = run(parts, examples, settings)
            single_each, single_whole, _ = run(parts, examples, {**settings, "trainer.cohort": 1})
            cells = f"{each * 1e3:.0f} | {single_each / each:.1f}x | {whole:.2f} | {single_whole / whole:.1f}x"
            print(f"| {label} | {cohort} | {cells} |", flush=True)
