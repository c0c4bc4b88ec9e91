"""Keeps a job from disturbing the process that hosts it."""

import contextlib
import ctypes
import functools
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from fedctl.jobcode import JobCode

# The global generators are one per process, so jobs that borrow them take turns.
_generators_lock = threading.RLock()
_AUTOCAST_DEFAULTS = {"cpu": (False, torch.bfloat16), "cuda": (False, torch.float16)}


@contextlib.contextmanager
def borrowed_generators() -> Iterator[None]:
    """Run users' code in this process, then put back the global generators and torch's thread count."""
    with _generators_lock:
        saved = torch.get_rng_state(), np.random.get_state(), random.getstate(), torch.get_num_threads()
        try:
            yield
        finally:
            torch.set_rng_state(saved[0])
            np.random.set_state(saved[1])
            random.setstate(saved[2])
            if torch.get_num_threads() != saved[3]:
                torch.set_num_threads(saved[3])


@contextlib.contextmanager
def as_in_a_worker(code: JobCode) -> Iterator[None]:
    """Lend a job's code the generators, its own default dtype, modes and folder, and then put the host's back.

    The working directory is lent only on the main thread: from any other, the host is at work in it meanwhile.
    """
    is_main = threading.current_thread() is threading.main_thread()
    folder = _working_in(code.base) if is_main else contextlib.nullcontext()
    with borrowed_generators(), folder, without_callers_modes():
        hosts = torch.get_default_dtype()
        torch.set_default_dtype(code.default_dtype or torch.float32)
        try:
            yield
        finally:
            code.default_dtype = torch.get_default_dtype()
            torch.set_default_dtype(hosts)


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """A notebook finds its modules through "" in ``sys.path``, which must go on meaning the caller's folder."""
    with contextlib.ExitStack() as undo:
        if "" in sys.path and (callers := os.getcwd()) not in sys.path:
            sys.path.append(callers)
            undo.callback(sys.path.remove, callers)
        undo.enter_context(contextlib.chdir(folder))
        yield


@functools.cache
def _thread_setter(name: str) -> Callable[[int], int]:
    return getattr(ctypes.CDLL(torch._C.__file__), name, lambda _: 0)


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """Keep this thread's tensor work off the workers' cores, where OpenMP's helpers would spin.

    ``torch.set_num_threads`` would change the whole process; these two calls change only the calling thread.
    """
    threads = torch.get_num_threads()
    set_openmp, set_mkl = _thread_setter("omp_set_num_threads"), _thread_setter("MKL_Set_Num_Threads_Local")
    set_openmp(1)
    mkl_threads = set_mkl(1)
    try:
        yield
    finally:
        set_openmp(threads)
        set_mkl(mkl_threads)


@contextlib.contextmanager
def without_callers_modes() -> Iterator[None]:
    """The caller's inference mode, no_grad, autocast and default device would otherwise change a job's results."""
    # Naming a device slows every call to torch, so only where it is needed.
    device = contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
    with torch.inference_mode(False), torch.enable_grad(), _outside_autocast(), device:
        yield


@contextlib.contextmanager
def _outside_autocast() -> Iterator[None]:
    """Step out of all the caller's autocast blocks.

    ``autocast(enabled=False)`` would be one more block. PyTorch keeps its half-precision copies of the weights until
    the outermost block ends, so a job's own autocast would compute with its first weights for ever.
    """
    depth = torch.autocast_increment_nesting() - 1
    for _ in range(depth + 1):
        torch.autocast_decrement_nesting()
    callers = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCAST_DEFAULTS}
    _set_autocast(_AUTOCAST_DEFAULTS)
    try:
        yield
    finally:
        _set_autocast(callers)
        for _ in range(depth):
            torch.autocast_increment_nesting()


def _set_autocast(settings: dict[str, tuple[bool, torch.dtype]]) -> None:
    torch.clear_autocast_cache()
    for kind, (is_enabled, dtype) in settings.items():
        torch.set_autocast_enabled(kind, is_enabled)
        torch.set_autocast_dtype(kind, dtype)
