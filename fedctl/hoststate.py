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
    """Lend a job's code the generators, its own default dtype and its folder, and then put the host's back.

    The working directory is lent only on the main thread: from any other, the host is at work in it meanwhile.
    """
    is_main = threading.current_thread() is threading.main_thread()
    with borrowed_generators(), _working_in(code.base) if is_main else contextlib.nullcontext():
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
    """The caller's inference mode, autocast and default device would otherwise change a job's results."""
    # Naming a device slows every call to torch, so only where it is needed.
    device = contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        device,
    ):
        yield
