"""A working directory for each client, so that clients which save a file under one name each get their own back."""

import contextlib
import fcntl
import os
import urllib.parse
import weakref
from collections.abc import Iterator
from pathlib import Path

from fedctl import Client

from .lending import CLIENT_FILES, is_clients_file, lend, take_back

_WEIGHTS = (".pt", ".pth", ".ckpt")


class ClientFolders:
    """Keeps them in the run directory or, where that is on another machine, beside the job."""

    def __init__(self, run_directory: Path | None) -> None:
        self._run = run_directory
        self._job_of: dict[Path, Path] = {}  # by each folder that is in use, the job's own
        weakref.finalize(self, _tidy_all, self._job_of)

    @contextlib.contextmanager
    def entered(self, client: Client) -> Iterator[None]:
        """Work in the client's folder, which shows the job's files as they are now."""
        job, folder = client.job.folder, self._folder_of(client)
        if folder is None:
            with contextlib.chdir(job):
                yield
            return
        folder.mkdir(parents=True, exist_ok=True)
        self._job_of[folder] = job
        with _locked(folder, fcntl.LOCK_EX):  # two workers may have a task of one client
            links = lend(job, folder)
            shared_weights = {link: _modified(link) for link in links if link.suffix in _WEIGHTS}
            with contextlib.chdir(folder):
                yield
        for path, before in shared_weights.items():
            if _modified(path) != before:
                raise RuntimeError(
                    f"{path} was overwritten, and is too large for each client to get a copy, so the clients would "
                    "read each other's: move it out of the job's folder, or save under another name"
                )

    def tidy(self, client: Client) -> None:
        """Leave in the client's folder only what it wrote."""
        folder = self._folder_of(client)
        if folder in self._job_of:
            _tidy(folder, self._job_of.pop(folder))

    def _folder_of(self, client: Client) -> Path | None:
        home = self._run if self._run and self._run.is_dir() else client.job.folder
        if client.job.edition == 1 or not os.access(home, os.W_OK):
            return None
        name = urllib.parse.quote(client.name, safe=" ").replace(".", "%2E")
        return home.absolute() / CLIENT_FILES / name / "working-directory"  # one down, so that `..` is its own too


def _modified(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


@contextlib.contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # or a DataLoader's processes would keep it
        os.close(descriptor)


def _tidy_all(job_of: dict[Path, Path]) -> None:
    while job_of:
        _tidy(*job_of.popitem())


def _tidy(folder: Path, job: Path) -> None:
    # A turn that holds the lock tidies after itself, and a job's folder need not be writable.
    with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        take_back(folder)
        for file in filter(Path.is_file, folder.iterdir()):
            _show_beside_job(file, job / file.name)


def _show_beside_job(file: Path, link: Path) -> None:
    """A script's author looks for its output in the job's folder. A file of the user's own there is left alone."""
    if is_clients_file(link):
        link.unlink()
    with contextlib.suppress(FileExistsError):
        link.symlink_to(os.path.relpath(file, link.parent))
