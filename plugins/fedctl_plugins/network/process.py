"""The process of ``fedctl client``, which is the site's alone: its signals, threads and working directory."""

import contextlib
import os
import signal
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fedctl import JobCancelledError, SpecError, cleanup_memory, keep_freed_memory
from fedctl_plugins.network.copies import site_plan
from fedctl_plugins.network.kits import Kit
from fedctl_plugins.network.link import is_loopback
from fedctl_plugins.network.site import JobEnded, Site
from fedctl_plugins.network.states import States


def run_site(
    job: Path, kit_folder: Path, settings: Mapping[str, Any], state: Path | None, device: str, patience: float
) -> None:
    kit = Kit(kit_folder.resolve(), for_server=False)

    def say(message: str) -> None:
        print(f"{kit.name}: {message}".encode(errors="backslashreplace").decode(), flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.closing(site_plan(job, settings, kit.name)) as plan,
        contextlib.closing(States((state or kit.folder / "state").resolve())) as states,
    ):
        # As in a worker, so that the job's code behaves as it did in simulation.
        plan.workload.code.enter()
        keep_freed_memory()
        if is_loopback(plan.document["executor"]["address"]) and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)  # the server and the other sites share these cores
        try:
            site = Site(plan, kit, states, _device(device), patience, say)
            cleanup_memory()  # the initial model, which the server's replaces
            _run_until_the_end(site)
        except KeyboardInterrupt:
            raise JobCancelledError from None
    say("the job is complete")


def _run_until_the_end(site: Site) -> None:
    """Asynchronous jobs end while sites still train. A signal gets them out of that, and out of a sleep too."""

    def interrupt(*_: object) -> None:
        if site.is_training and site.link.ended.is_set():
            raise JobEnded

    signal.signal(signal.SIGUSR1, interrupt)
    main = threading.get_ident()
    site.run(on_end=lambda: signal.pthread_kill(main, signal.SIGUSR1))


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise SpecError(f"cannot use --device {name}: {error}") from None
