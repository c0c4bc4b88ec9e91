"""fedctl on its default settings, checkpoints included. Like the peers, it evaluates only at the end."""

from pathlib import Path

import fedctl
from definitions import BATCH, DATA_DIR, LR, chosen, record

MODELS = {"MLP": {"type": "mlp", "sizes": [784, 200, 200, 10]}, "LeNet": "lenet", "Blob": "fedctl_parts:Blob"}


def job_for(s):
    job = {
        "base": str(Path(__file__).parent),
        "workflow": {
            "type": "cyclic" if s.workload == "cyclic" else "fedavg",
            "num_rounds": s.rounds,
            "num_clients": s.per_round,
        },
        "clients": {"count": s.clients},
        "model": MODELS[s.model],
        "evaluate": {"every": 0},
    }
    if s.silo:
        return {**job, "trainer": "fedctl_parts:AddOne"}
    rows = s.clients * s.samples
    data = {"type": "idx"} if rows == 60_000 else {"type": "fedctl_parts:first_rows", "rows": rows}
    trainer = {"type": "supervised", "batch_size": BATCH, "optimizer": {"type": "sgd", "lr": LR}}
    return {**job, "data": {**data, "path": DATA_DIR}, "trainer": trainer}


def main():
    s = chosen()
    result = fedctl.run(job_for(s), set=fedctl.parse_settings(getattr(s, "set", [])))
    for line in result.history:
        record(mark=line["elapsed"])
    if s.silo:
        assert all(tensor.min() == tensor.max() == s.rounds for tensor in result.model.params.values())
    record(accuracy=result.metrics.get("test_accuracy"), clients=s.clients, per_round=s.per_round)


if __name__ == "__main__":
    main()
