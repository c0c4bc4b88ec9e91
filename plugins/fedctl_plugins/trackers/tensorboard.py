"""The `tensorboard` tracker."""

import hashlib
import json
import os
import textwrap
import time
from pathlib import Path
from typing import Any

from fedctl_plugins.trackers.tracker import Tracker


class TensorBoard(Tracker):
    """Writes each round's metrics as TensorBoard scalars.

    Args:
        path: A log folder for several runs, in which this one gets a folder. By default, `tensorboard/` in the run.
    """

    def __init__(self, path: Path | None = None) -> None:
        super().__init__("tensorboard")
        self._root = path

    def start(self, run: Path, spec: dict[str, Any]) -> None:
        # Runs of one name in different places must not pass for each other's resumes.
        unique = f"{run.name}-{hashlib.sha256(os.fsencode(run)).hexdigest()[:6]}"
        folder = self._root / unique if self._root else run / "tensorboard"
        folder.mkdir(parents=True, exist_ok=True)
        self._file = folder / f"events.out.tfevents.{time.time():.6f}.fedctl"
        self._last: tuple[int, dict[str, float]] | None = None
        self._write(file_version="brain.Event:2")

    def describe(self, spec: dict[str, Any]) -> None:
        text = textwrap.indent(json.dumps(spec, indent=2), "    ")  # a code block, to Markdown
        tensor = {"dtype": "DT_STRING", "string_val": [text.encode()]}
        value = {"tag": "job", "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
        self._write(summary={"value": [value]})

    def record(self, step: int, metrics: dict[str, float]) -> None:
        if self._last is None:  # readers then drop what an earlier attempt wrote from this step on
            self._write(step=step, session_log={"status": "START"})
        written = self._last[1] if self._last and self._last[0] == step else {}
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items() if written.get(name) != value]
        self._write(step=step, summary={"value": values})
        self._last = step, metrics

    def finish(self, status: str) -> None:
        pass

    def _write(self, **fields: Any) -> None:
        """At once, with no thread and no file left open, so that a killed job loses nothing."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._file.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
