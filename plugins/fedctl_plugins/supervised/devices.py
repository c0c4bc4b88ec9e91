"""What fits in an accelerator's memory."""

import weakref

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

_resident: weakref.WeakKeyDictionary[TensorDataset, dict[torch.device, tuple[Tensor, ...]]]
_resident = weakref.WeakKeyDictionary()
_DATA_SHARE = 0.4


def free_bytes(device: torch.device) -> int:
    """Rounded down to a power of two, so that two runs of a job nearly always decide alike."""
    return 1 << max(torch.cuda.mem_get_info(device)[0].bit_length() - 1, 0)


def resident(dataset: TensorDataset, device: torch.device) -> tuple[Tensor, ...]:
    """A dataset's tensors, moved to the device once and for all if they leave room there for training."""
    copies = _resident.setdefault(dataset, {})
    if device not in copies:
        fits = sum(tensor.nbytes for tensor in dataset.tensors) <= _DATA_SHARE * free_bytes(device)
        copies[device] = tuple(tensor.to(device) if fits else tensor for tensor in dataset.tensors)
    return copies[device]
