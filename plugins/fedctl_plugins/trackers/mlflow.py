"""The `mlflow` tracker. MLflow runs in a process of its own.

Importing it configures logging and starts its telemetry, which only the environment can turn off, and a server that is
down costs it minutes of retries. None of that may touch the job or its host.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat

from fedctl_plugins.report.flat import flatten
from fedctl_plugins.trackers.tracker import Tracker

_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
_STATUSES = {"completed": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}


class MLflow(Tracker):
    """Logs the job's options and each round's metrics to an MLflow run. A resume continues that run.

    Args:
        tracking_uri: By default MLflow's own: `MLFLOW_TRACKING_URI`, or else a store in the working directory.
        experiment: By default `MLFLOW_EXPERIMENT_NAME`, or else the job's name.
        run_name: By default the run directory's name.
        timeout: The longest wait, in seconds, for MLflow to catch up when the job has ended.
    """

    opens_connections = True

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        run_name: str | None = None,
        timeout: PositiveFloat = 60.0,
    ) -> None:
        super().__init__("mlflow")
        self._uri, self._experiment, self._run_name, self._timeout = tracking_uri, experiment, run_name, timeout

    def start(self, run: Path, spec: dict[str, Any]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._writer = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("mlflow_writer.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            cwd=spec["base"] if self._uri else None,  # a path in a job is relative to its file
            env=os.environ | _NO_TELEMETRY,
            start_new_session=True,  # so that it outlives a Ctrl-C, and can record it
        )
        experiment = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or spec["name"]
        self._send(uri=self._uri, experiment=experiment, name=self._run_name or run.name, directory=str(run))

    def describe(self, spec: dict[str, Any]) -> None:
        self._send(params={name: v if isinstance(v, str) else json.dumps(v) for name, v in flatten(spec).items()})

    def record(self, step: int, metrics: dict[str, float]) -> None:
        self._send(metrics=metrics, step=step, milliseconds=time.time_ns() // 10**6)

    def finish(self, status: str) -> None:
        self._send(status=_STATUSES[status])
        self._close()

    def _send(self, **message: Any) -> None:
        assert self._writer.stdin is not None
        try:
            self._writer.stdin.write(json.dumps(message).encode() + b"\n")
            self._writer.stdin.flush()
        except BrokenPipeError:
            self._close()
            raise

    def _close(self) -> None:
        """Raises unless everything was logged."""
        assert self._writer.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._writer.stdin.close()
        with self._errors:
            try:
                if self._writer.wait(self._timeout):
                    self._errors.seek(0)
                    raise RuntimeError(self._errors.read().decode(errors="replace").strip().rpartition("\n")[2])
            except subprocess.TimeoutExpired:
                raise TimeoutError(f"MLflow had not caught up after {self._timeout:g} s") from None
            finally:
                self._writer.kill()
                self._writer.wait()
