"""The inside of a Ray actor."""

import functools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
import torch

from fedctl import (
    Arena,
    JobError,
    Runtime,
    Setup,
    SpecError,
    Store,
    cleanup_memory,
    describe_error,
    keep_freed_memory,
    unship,
)

from .folder import JobFolder
from .parcels import Bytes, bytes_of, pack, store_over, unpack

Reply = tuple[bytes, list[Bytes]]


class Actor:
    """A reply names a store by its place among the reply's arrays, or by a 1-tuple of its place in the request."""

    def __init__(self) -> None:
        self._setup: Setup | None = None
        self._recent: dict[int, Store] = {}  # the last request's stores, by the host's version

    def placed(self) -> None:
        """Returns once the cluster has found room for this actor."""

    def set_up(self, folder: JobFolder, shipped: bytes, on_gpu: bool) -> SpecError | JobError | None:
        torch.set_num_threads(1)
        keep_freed_memory()
        if on_gpu and not torch.cuda.is_available():
            return JobError("Ray gave a worker a GPU, but PyTorch on that node cannot use CUDA")
        try:
            node = ray.get_runtime_context()
            code = folder.arrive(Path(node.get_temp_dir(), node.get_session_name()))  # beside the cluster's logs
            code.enter()
            workload = unship(shipped, code)
            folder.relocate(workload, code)
        except Exception as error:
            return JobError(f"the job's code could not be loaded on a Ray node:\n{describe_error(error)}")
        self._runtime = Runtime(workload, torch.device("cuda", 0)) if on_gpu else Runtime(workload, allocator=Arena())
        try:
            self._setup = self._runtime.set_up()
        except (SpecError, JobError) as error:
            return error
        return None

    def describe(self) -> Reply:
        return _reply(self._setup, {})

    def run(self, request: bytes, *arrays: Bytes) -> Reply:
        self._setup, lent = None, dict[Store, int]()
        cohorts, clean = unpack(request, functools.partial(self._store, arrays, lent))
        self._recent = {-1 - store.version: store for store in lent}
        if clean:
            cleanup_memory(cuda_empty_cache=True)
            if isinstance(self._runtime.allocator, Arena):
                self._runtime.allocator.trim()
        start = time.perf_counter()
        outcomes = [outcome for cohort in cohorts for outcome in self._runtime.run(cohort)]
        return _reply((outcomes, time.perf_counter() - start), lent)

    def _store(self, arrays: tuple[Bytes, ...], lent: dict[Store, int], name: tuple[int, int], groups: Any) -> Store:
        place, version = name
        if (store := self._recent.get(version)) is None:
            store = store_over(arrays[place], groups, self._runtime.allocator)
            if self._runtime.device.type == "cuda":
                store = store.copy()
                store.borrowed = True
            store.version = -1 - version  # apart from this process's own numbers
        lent[store] = place
        return store


def _reply(value: Any, lent: Mapping[Store, int]) -> Reply:
    arrays: list[Bytes] = []

    def name_of(store: Store) -> int | tuple[int]:
        if store in lent:  # frozen tensors, or a model that came back unchanged
            return (lent[store],)
        arrays.append(bytes_of(store))
        return len(arrays) - 1

    return pack(value, name_of), arrays
