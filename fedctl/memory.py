"""Gives freed memory back to the system."""

import ctypes
import gc

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """For workers: glibc would hand each step's activations back to the system, to be faulted in again at the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def trim_heap() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def cleanup_memory(cuda_empty_cache: bool = False) -> None:
    """Run the collector and, where the C library has it, ``malloc_trim``. Empty the CUDA cache if asked."""
    gc.collect()
    trim_heap()
    if cuda_empty_cache and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
