import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch

import fedctl
from support import digits_job

httpx = pytest.importorskip("httpx")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

EXAMPLE = Path(__file__).parents[2] / "examples" / "platform"
SPEC = digits_job(1, trainer={"type": "supervised", "cohort": 1})
BOB = {"Authorization": "Bearer bobs-token"}


@contextlib.contextmanager
def platform(home):
    (home / "tokens.json").write_text(json.dumps({"ada": "adas-token", "bob": "bobs-token"}))
    with socket.create_server(("127.0.0.1", 0)) as listener, (home / "log").open("a") as log:
        command = [sys.executable, "-m", "uvicorn", "app:app", "--app-dir", EXAMPLE, "--fd", str(listener.fileno())]
        environment = {**os.environ, "PLATFORM_HOME": str(home)}
        server = subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()], stdout=log)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        headers = {"Authorization": "Bearer adas-token"}
        with httpx.Client(base_url=address, headers=headers, timeout=120, trust_env=False) as client:
            yield client
        server.terminate()
        server.wait(30)
    finally:
        server.kill()
        server.wait()


def read_events(client, job, until="the end", offset=0):
    seen = []
    with client.stream("GET", f"/jobs/{job}/events", params={"offset": offset}) as response:
        for line in response.iter_lines():
            seen.append(json.loads(line))
            if seen[-1]["type"] == until:
                break
    return seen


def test_the_platform_serves_its_tenants_across_a_restart(tmp_path):
    with platform(tmp_path) as client:
        assert client.get("/jobs", headers={"Authorization": "Bearer wrong"}).status_code == 401
        refused = client.post("/jobs", json={**SPEC, "model": "nets:Net", "data": {"type": "idx", "path": "../bob"}})
        assert refused.status_code == 422
        assert [problem["path"] for problem in refused.json()["errors"]] == ["model", "data.path"]

        short = client.post("/jobs", json=SPEC).json()["id"]
        endless = client.post("/jobs", json={**SPEC, "workflow": {"type": "fedavg", "num_rounds": 10**9}}).json()["id"]
        events = read_events(client, short)
        assert read_events(client, short, offset=5) == events[5:]
        served = safetensors.torch.load(client.get(f"/jobs/{short}/model").content)
        assert fedctl.Params(served) == fedctl.run(SPEC, "alone", {"executor.workers": 0}).model.params
        assert not list(tmp_path.glob("runs/*/model.safetensors"))

        assert client.get("/jobs", headers=BOB).json() == []
        for method, path in [("GET", "/model"), ("GET", "/events"), ("POST", "/cancel"), ("POST", "/resume")]:
            assert client.request(method, f"/jobs/{short}{path}", headers=BOB).status_code == 404
        assert client.post("/jobs", json=SPEC, params={"start_from": short}, headers=BOB).status_code == 404

        further = client.post("/jobs", json=SPEC, params={"start_from": short}).json()["id"]
        read_events(client, endless, until="round_ended")
        client.post(f"/jobs/{endless}/cancel")
        assert read_events(client, endless)[-1]["data"]["status"] == "cancelled"
        losses = [run[-1]["data"]["metrics"]["test_loss"] for run in (events, read_events(client, further))]
        assert losses[1] < losses[0]
    assert short in (tmp_path / "log").read_text()

    with platform(tmp_path) as client:
        statuses = {job["id"]: job["status"] for job in client.get("/jobs").json()}
        assert statuses == {short: "completed", endless: "cancelled", further: "completed"}
        assert client.post(f"/jobs/{endless}/resume").status_code == 202
        assert read_events(client, endless, until="job_resumed")[-1]["data"]["rounds"] > 0
    assert fedctl.Engine(tmp_path / "runs").job(endless).status == "cancelled"
