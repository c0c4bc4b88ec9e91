"""The process behind the `mlflow` tracker. It reads JSON lines: which run, then params and metrics, then a status."""

import json
import os
import queue
import re
import sys
import threading
from pathlib import Path
from typing import Any

_MAX_KEY, _MAX_VALUE = 240, 6000


def _key(name: str) -> str:
    """MLflow refuses other characters, and names that look like paths."""
    return re.sub(r"[^\w\-. ]|^\.|^$", "_", name)[:_MAX_KEY]


class Writer:
    def __init__(self, uri: str | None, experiment: str, name: str, directory: str) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient(uri)
        self._logged: set[tuple[str, int, float]] = set()
        self._params: dict[str, str] = {}
        marker = Path(directory) / "mlflow_run_id"
        earlier = marker.read_text().strip() if marker.is_file() else ""  # a kill can leave it empty
        if not (earlier and self._continue(earlier)):
            tags = {"fedctl.run_directory": directory}
            self._id: str = self._client.create_run(self._experiment(experiment), tags=tags, run_name=name).info.run_id
            marker.write_text(self._id)

    def _experiment(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException:  # another job may just have made it
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return str(found.experiment_id)

    def _continue(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            data = self._client.get_run(run_id).data
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise
        self._id, self._params = run_id, data.params
        for key in data.metrics:
            self._logged |= {(key, point.step, point.value) for point in self._client.get_metric_history(run_id, key)}
        self._client.update_run(run_id, status="RUNNING")
        return True

    def log(self, messages: list[dict[str, Any]]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        metrics, params, tags = [], {}, {}
        for message in messages:
            for name, value in message.get("metrics", {}).items():
                if (point := (_key(name), message["step"], value)) not in self._logged:
                    self._logged.add(point)
                    metrics.append(Metric(point[0], value, message["milliseconds"], message["step"]))
            for name, text in message.get("params", {}).items():
                key, value = _key(name), text[:_MAX_VALUE]
                if key not in self._params:
                    params[key] = Param(key, value)
                elif self._params[key] != value:  # a param can never change
                    tags[key] = RunTag(f"resumed.{key}", value)
        self._client.log_batch(self._id, metrics, list(params.values()), list(tags.values()))

    def end(self, status: str) -> None:
        self._client.set_terminated(self._id, status)


def _follow(inbox: queue.SimpleQueue[dict[str, Any]]) -> None:
    writer = Writer(**inbox.get())
    while True:
        messages = [inbox.get()]
        while "status" not in messages[-1] and not inbox.empty():
            messages.append(inbox.get())
        writer.log(messages)
        if "status" in messages[-1]:
            return writer.end(messages[-1]["status"])


def main() -> None:
    inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def read() -> None:
        """Always, so that the pipe never fills and holds the job up."""
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):
                inbox.put(json.loads(line))
        inbox.put({"status": "KILLED"})  # reached only if the job's process died without sending one

    threading.Thread(target=read, daemon=True).start()
    try:
        _follow(inbox)
    except Exception as error:
        print(f"{type(error).__name__}: {' '.join(str(error).split())[:500]}", file=sys.stderr, flush=True)
        os._exit(1)  # the reader holds the lock of standard input, which an ordinary exit waits for
    os._exit(0)


if __name__ == "__main__":
    main()
