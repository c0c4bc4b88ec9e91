"""Gives freed memory back to the system."""

import ctypes
import gc

import torch


def cleanup_memory(cuda_empty_cache: bool = False) -> None:
    """Run the collector and, where the C library has it, ``malloc_trim``. Empty the CUDA cache if asked."""
    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
    if cuda_empty_cache and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
