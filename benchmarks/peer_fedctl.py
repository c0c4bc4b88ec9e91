"""fedctl on its default settings, checkpoints included. Like the peers, it evaluates only at the end."""

import json
from pathlib import Path

from safetensors.numpy import load_file

import fedctl
from definitions import BATCH, DATA_DIR, LR, chosen, record
from fedctl_sites import deploy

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
    s, extra = chosen(), {}
    if s.workload == "silo-net":
        extra["server_peak_mb"] = round(deploy(job_for(s), "run") / 1e6)
    else:
        fedctl.run(job_for(s), "run", fedctl.parse_settings(getattr(s, "set", [])))
    history = [json.loads(line) for line in Path("run/history.jsonl").read_text().splitlines()]
    for line in history:
        record(mark=line["elapsed"])
    if s.silo:
        assert all(array.min() == array.max() == s.rounds for array in load_file("run/model.safetensors").values())
    record(accuracy=history[-1]["metrics"].get("test_accuracy"), clients=s.clients, per_round=s.per_round, **extra)


if __name__ == "__main__":
    main()
