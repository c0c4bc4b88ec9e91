"""Chooses the devices, and puts one of the local executor's workers on each."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt

from fedctl import ExecutorContext, LocalExecutor, Problem, Setup, SpecError, Station

DeviceName = Annotated[str, Field(pattern=r"^(cpu|cuda(:\d{1,4})?)$")]


class GpuExecutor(LocalExecutor):
    """Runs tasks in one worker process for each CUDA device. Models and their aggregation stay on the devices.

    Args:
        devices: Such as `["cuda:0", "cuda:1"]`; by default, all that are visible. The workflow's models live on the
            first. `["cpu"]` runs the same code without CUDA.
        ipc: Pass models between processes in device memory. Turn it off where CUDA has no IPC, and they pass through
            the host's memory.
    """

    def __init__(
        self,
        devices: Annotated[list[DeviceName | NonNegativeInt], Field(min_length=1)] | None = None,
        ipc: bool = True,
    ) -> None:
        super().__init__(len(devices) if devices else "auto")
        self._names, self._ipc = devices, ipc

    def start(self, context: ExecutorContext) -> Setup:
        devices = self._devices()
        self.stations = [Station(device, devices[0], self._ipc) for device in devices]
        self.workers = self.cohort_lanes = len(devices)
        setup = super().start(context)
        setup.resolved["executor.devices"] = [str(device) for device in devices]
        return setup

    def check_job(self, plan: object) -> list[Problem]:
        try:
            self._devices()
        except SpecError as error:
            return error.errors
        return []

    def _devices(self) -> list[torch.device]:
        if self._names and set(self._names) == {"cpu"}:
            return [torch.device("cpu")] * len(self._names)
        if not torch.cuda.is_available():
            why = "none is visible" if torch.backends.cuda.is_built() else f"torch {torch.__version__} has no CUDA"
            raise _refusal(f'no CUDA device: {why}. Use the local executor, or ["cpu"] here to try this one')
        count = torch.cuda.device_count()
        devices = []
        for name in self._names or range(count):
            index = None if name == "cpu" else int(str(name).removeprefix("cuda").removeprefix(":") or 0)
            if index is not None and index >= count:
                raise _refusal(f"there is no CUDA device {index}: {count} visible, numbered from 0")
            devices.append(torch.device("cpu") if index is None else torch.device("cuda", index))
        return devices

    def close(self, completed: bool) -> None:
        super().close(completed)
        if any(station.host_device.type == "cuda" for station in self.stations):
            torch.cuda.empty_cache()


def _refusal(message: str) -> SpecError:
    return SpecError([Problem("executor.devices", message)])
