"""What fits in an accelerator's memory."""

import weakref

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

_DATA_SHARE = 0.5


def free_bytes(device: torch.device) -> int:
    """Rounded down to a power of two, so that two runs of a job nearly always decide alike."""
    return 1 << max(torch.cuda.mem_get_info(device)[0].bit_length() - 1, 0)


class _Residents:
    def __init__(self, device: torch.device) -> None:
        self.room = _DATA_SHARE * free_bytes(device)
        self.tensors: weakref.WeakKeyDictionary[TensorDataset, tuple[Tensor, ...]] = weakref.WeakKeyDictionary()


_residents: dict[torch.device, _Residents] = {}


def resident(dataset: TensorDataset, device: torch.device) -> tuple[Tensor, ...]:
    """A dataset's tensors, moved to the device once and for all while the datasets' share of its memory lasts."""
    held = _residents.get(device) or _residents.setdefault(device, _Residents(device))
    if dataset not in held.tensors:
        nbytes = sum(tensor.nbytes for tensor in dataset.tensors)
        if nbytes > held.room:
            return dataset.tensors
        held.tensors[dataset] = tuple(tensor.to(device) for tensor in dataset.tensors)
        held.room -= nbytes
    return held.tensors[dataset]
