"""The `script` trainer."""

import contextlib
import functools
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from fedctl import Client, FLModel, InputPath, JobCode, ScriptLink

from .folders import ClientFolders
from .residents import Residents


class Script:
    """Runs a training script that loops on `fedctl.client`. Each client has its own copy, with its own variables.

    Args:
        path: The script. It runs as `__main__`, in a folder of the client's own that shows the job's files.
        args: Its command line, as a list or as one string that is split as a shell would.
        keep_alive: Keep each client's script waiting between its turns. If false, every turn runs it from the top.
    """

    names_code = True
    reads_overrides = True  # the script finds them in `meta`
    validate_by_building = True

    def __init__(
        self,
        path: InputPath,
        args: str | list[str] = "",
        keep_alive: bool = True,
        engine_run_directory: Path | None = None,
    ) -> None:
        if Path(path).is_dir():
            raise ValueError(f"{path} is a folder, not a script")
        self._path, self._args = Path(path), shlex.split(args) if isinstance(args, str) else args
        self.resident = keep_alive
        self._copies = Residents("the script", _Copy.close)
        self._folders = ClientFolders(engine_run_directory)

    def run_task(self, name: str, model: FLModel, client: Client) -> FLModel:
        with self._in_own_folder(client):
            copy = self._copies.of(client, lambda: _Copy(self._path, self._args))
            try:
                with copy.as_main():
                    return copy.link.turn(name, model, client)
            finally:
                if copy.link.ended or not self.resident:
                    self._run_to_end(copy, client)

    def finish(self, client: Client) -> None:
        if copy := self._copies.find(client):
            with self._in_own_folder(client):
                self._run_to_end(copy, client)
        else:
            self._copies.drop(client)

    @contextlib.contextmanager
    def _in_own_folder(self, client: Client) -> Iterator[None]:
        try:
            with self._folders.entered(client):
                yield
        finally:
            if self._copies.find(client) is None:
                self._folders.tidy(client)

    def _run_to_end(self, copy: "_Copy", client: Client) -> None:
        try:
            with copy.as_main():
                copy.link.finish(client)
        finally:
            self._copies.drop(client)


class _Copy:
    """One client's script, with its own import of the modules beside it."""

    def __init__(self, path: Path, args: list[str]) -> None:
        program = compile(path.read_bytes(), path, "exec", dont_inherit=True)
        self._code = JobCode(path.parent)
        self._main, self._argv = self._code.new_main(path), [str(path), *args]
        self.link = ScriptLink(functools.partial(exec, program, vars(self._main)))

    @contextlib.contextmanager
    def as_main(self) -> Iterator[None]:
        """Lend the script what Python would have given it as a process of its own."""
        argv, main = sys.argv, sys.modules["__main__"]
        sys.argv, sys.modules["__main__"] = self._argv, self._main
        try:
            yield
        finally:
            sys.argv, sys.modules["__main__"] = argv, main

    def close(self) -> None:
        self.link.dismiss()
        self._code.close()
