"""A site's ``client.state``, which stays on its own disk. The server commits, and checkpoints, only a token."""

import fcntl
import secrets
from pathlib import Path

from fedctl import SpecError, write_atomically
from fedctl_plugins.network.protocol import TaskHeader

_DATA = "data-fingerprint"


def _generation(token: str | None) -> int:
    return 0 if token is None else int(token.partition("-")[0])


class States:
    """Each task names the version to start from, so a late result or a resumed server needs no rolling back."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise SpecError(f"{folder} is in use: this site is already running") from None
        except OSError as error:
            raise SpecError(f"cannot keep state in {folder}: {error.strerror}; choose a folder with --state") from None

    def _path(self, task: TaskHeader, token: str) -> Path:
        return self._folder / task.run / f"{token}.safetensors"

    def read(self, task: TaskHeader) -> bytes | None:
        return None if task.state is None else self._path(task, task.state).read_bytes()

    def write(self, task: TaskHeader, state: bytes) -> str:
        token = f"{_generation(task.state) + 1}-{secrets.token_hex(8)}"
        write_atomically(self._path(task, token), lambda temporary: temporary.write_bytes(state))
        return token

    def prune(self, task: TaskHeader) -> None:
        """Forget the versions that no checkpoint holds, and those of results that were never delivered."""
        needed = range(_generation(task.oldest_state), _generation(task.state))
        for path in (self._folder / task.run).glob("[0-9]*-*.safetensors"):
            if path.stem != task.state and _generation(path.stem) not in needed:
                path.unlink()

    def data_of(self, run: str) -> str | None:
        """The fingerprint of the data with which this site has taken part in a run, if it has."""
        path = self._folder / run / _DATA
        return path.read_text() if path.exists() else None

    def keep_data_of(self, run: str, fingerprint: str) -> None:
        write_atomically(self._folder / run / _DATA, lambda temporary: temporary.write_text(fingerprint))

    def close(self) -> None:
        self._lock.close()
