"""Shows the files beside a job in a client's folder, so that relative paths find them.

Small files are copied, so that a client may overwrite its own. Large files and crowded folders are linked.
"""

import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path
from typing import Any

CLIENT_FILES = "client-files"
_RECORD = ".lent.json"  # by relative path: what was lent, and how it looked in the client's folder
_PARTIAL = ".lent.partial"
_COPIED_BYTES = 8 << 20  # in all, for each client
_INNER_ENTRIES = 200  # in all, of the folders that are made anew


def lend(job: Path, folder: Path) -> list[Path]:
    """Bring the folder up to date, around whatever the client has written. Returns the job's paths that are linked."""
    inner_folders, files = _contents(job, folder)
    copied = _copied(files)
    files |= _neighbours(job)
    wanted = {name: _stamp(path.stat()) if name in copied else str(path) for name, path in files.items()}
    before = _read_record(folder)
    record = {}
    for name, (source, stamp) in before.items():
        if wanted.get(name) == source:
            record[name] = [source, stamp]
        else:
            _remove_if_untouched(folder / name, stamp)
    for name in inner_folders:
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            (folder / name).mkdir()
    for name, path in files.items():
        place = folder / name
        if name in record or os.path.lexists(place) or not place.parent.is_dir():
            continue
        if name in copied:
            Path(shutil.copy2(path, folder / _PARTIAL)).replace(place)
        else:
            place.symlink_to(path)
        record[name] = [wanted[name], _stamp(place.lstat())]
    if record != before:
        (folder / _PARTIAL).write_text(json.dumps(record), encoding="utf-8")
        (folder / _PARTIAL).replace(folder / _RECORD)
    return [path for name, path in files.items() if name not in copied]


def take_back(folder: Path) -> None:
    """Remove what was lent and has not been overwritten, and the folders that are then empty."""
    for name, (_, stamp) in _read_record(folder).items():
        _remove_if_untouched(folder / name, stamp)
    (folder / _RECORD).unlink(missing_ok=True)
    for parent, names, _ in os.walk(folder, topdown=False):
        for name in names:
            with contextlib.suppress(OSError):
                Path(parent, name).rmdir()


def is_clients_file(path: Path) -> bool:
    """Whether it is a link to what some client wrote, which no other may see."""
    return path.is_symlink() and CLIENT_FILES in path.readlink().parts


def _contents(job: Path, client_folder: Path) -> tuple[list[str], dict[str, Path]]:
    """The folders to make anew, and all that goes into them, by relative path and outermost first."""
    folders, files = [], {}
    room = _INNER_ENTRIES
    waiting = sorted(os.listdir(job))
    for name in waiting:  # it grows
        path = job / name
        if path.name == CLIENT_FILES or is_clients_file(path):
            continue
        inner = _entries_of(path, room) if not client_folder.is_relative_to(path) else None
        if inner is None:
            files[name] = path
        else:
            folders.append(name)
            waiting += [f"{name}/{entry}" for entry in inner]
            room -= len(inner)
    return folders, files


def _neighbours(job: Path) -> dict[str, Path]:
    """What `../NAME` finds from the job's folder, unless the folder above is crowded."""
    above = job.resolve().parent
    paths = (above / name for name in _listed(above, _INNER_ENTRIES) or ())
    return {f"../{path.name}": path for path in paths if path.name != CLIENT_FILES and not is_clients_file(path)}


def _entries_of(path: Path, most: int) -> list[str] | None:
    """None for what is lent as a whole: a file, or a folder that is crowded, hidden or unreadable."""
    if path.name.startswith((".", "__")) or path.is_symlink():
        return None
    return _listed(path, most)


def _listed(folder: Path, most: int) -> list[str] | None:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        names = [entry.name for entry in itertools.islice(entries, most + 1)]
        return sorted(names) if len(names) <= most else None
    return None


def _copied(files: dict[str, Path]) -> set[str]:
    """The outermost and smallest first. Nobody overwrites code."""
    readable = (name for name, path in files.items() if path.is_file() and os.access(path, os.R_OK))
    sizes = {name: files[name].stat().st_size for name in readable if not name.endswith(".py")}
    copied, room = set(), _COPIED_BYTES
    for name in sorted(sizes, key=lambda name: (name.count("/"), sizes[name])):
        if sizes[name] <= room:
            copied.add(name)
            room -= sizes[name]
    return copied


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def _read_record(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return dict(json.loads((folder / _RECORD).read_bytes()))
    return {}


def _remove_if_untouched(path: Path, stamp: list[int]) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if _stamp(path.lstat()) == stamp:
            path.unlink()
