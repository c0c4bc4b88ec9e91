"""Clients' states on disk. A checkpoint adds only those that have changed to the log of an earlier one."""

import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fedctl.rundir import write_atomically

_HEAD = struct.Struct("<QQ")  # a client's index, and the size of the state that follows
_MOST_GROWTH = 1.5  # a log that would exceed its live states by this factor is replaced
# Each call that lets go of the interpreter's lock may wait 5 ms to get it back, so the calls are few and large.
_CHUNK_BYTES = 4 << 20


class StateLog(NamedTuple):
    """``versions`` has a number for each client, which changes whenever its state may have."""

    path: Path
    size: int
    checksum: int
    versions: Mapping[int, int]


def store_states(
    states: Mapping[int, bytes], versions: Mapping[int, int], log: StateLog | None, new_path: Path
) -> StateLog:
    """Extend the log, or start another at ``new_path``. Either way, what the log held stays whole."""
    if log is not None:
        changed = {client: state for client, state in states.items() if log.versions.get(client) != versions[client]}
        if log.size + _size(changed) <= _MOST_GROWTH * _size(states) and log.path.exists():
            return StateLog(log.path, *_write(log.path, changed, log.size, log.checksum), versions)
    size, checksum = write_atomically(new_path, lambda temporary: _write(temporary, states, 0, 0))
    return StateLog(new_path, size, checksum, versions)


def _size(states: Mapping[int, bytes]) -> int:
    return sum(map(len, states.values())) + _HEAD.size * len(states)


def _write(path: Path, states: Mapping[int, bytes], start: int, checksum: int) -> tuple[int, int]:
    with path.open("ab") as file:
        file.truncate(start)  # a write that failed may have left more
        for chunk in _chunks(states):
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.flush()
        os.fsync(file.fileno())
    return start + _size(states), checksum


def _chunks(states: Mapping[int, bytes]) -> Iterator[bytes]:
    pieces: list[bytes] = []
    size = 0
    for client, state in states.items():
        pieces += _HEAD.pack(client, len(state)), state
        if (size := size + len(state)) >= _CHUNK_BYTES:
            yield b"".join(pieces)
            pieces, size = [], 0
    yield b"".join(pieces)


def read_states(path: Path, size: int, checksum: int) -> dict[int, bytes]:
    """Each client's last state in the log's first ``size`` bytes. Raises ValueError if they are damaged."""
    if not path.is_file() or path.stat().st_size < size:
        raise ValueError(f"{path.name} is missing or cut short")
    states, found = {}, 0
    with path.open("rb") as file:
        while size >= _HEAD.size:
            client, length = _HEAD.unpack(head := file.read(_HEAD.size))
            if not length or (size := size - _HEAD.size - length) < 0:
                break
            states[client] = file.read(length)
            found = zlib.crc32(states[client], zlib.crc32(head, found))
    if size or found != checksum:
        raise ValueError(f"the checksum of {path.name} is wrong")
    return states
