"""Runs a script that loops on ``fedctl.client``, one turn at a time."""

import contextlib
import ctypes
import queue
import threading
from collections.abc import Callable

import torch

from fedctl.hoststate import single_threaded
from fedctl.model import FLModel
from fedctl.participant import Client
from fedctl.updates import checked_result

_UNWIND_SECONDS = 3.0
_here = threading.local()


def current_link() -> "ScriptLink":
    link: ScriptLink | None = getattr(_here, "link", None)
    if link is None:
        raise RuntimeError(
            "fedctl.client works on the main thread of a script that a job runs: "
            'write "trainer": {"type": "script", "path": "train.py"} in the job, and start it with fedctl run'
        )
    return link


class _Dismissed(BaseException):
    """Unwinds a script whose job failed, or that asks for more after the job's end."""


class ScriptLink:
    """One client's script. It has a thread, but never runs at the same time as its caller or another script.

    ``program`` is the script. The first ``turn`` starts it.
    """

    client: Client

    def __init__(self, program: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._live, args=(program,), name="fedctl-script", daemon=True)
        self._to_script: queue.SimpleQueue[bool] = queue.SimpleQueue()  # whether to go on
        self._to_caller: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._coming: tuple[str, FLModel] | None = None
        self._base = FLModel()
        self._reply: FLModel | None = None
        self._over = self._dismissed = False
        self._asked_after_the_end = 0
        self.task_name: str | None = None
        self.received: FLModel | None = None
        self.ended = False

    def turn(self, task_name: str, model: FLModel, client: Client) -> FLModel:
        """Run the script until it has answered this task and waits for the next, or ends. Raises what it raises."""
        self._coming = task_name, model
        self._resume(client)
        reply, self._reply = self._reply, None
        if reply is None:
            raise RuntimeError(f"the script ended without sending a result for the task {task_name!r}")
        return reply

    def finish(self, client: Client) -> None:
        """Tell the script that the job is over, and run it to its end."""
        self._over = True
        if not self.ended:
            self._resume(client)

    def dismiss(self) -> None:
        """Unwind the script from where it waits. What follows its loop does not run."""
        self._dismissed = True
        self._to_script.put(False)

    def _resume(self, client: Client) -> None:
        self.client = client
        if self._thread.ident is None:
            self._threads = torch.get_num_threads()
            self._thread.start()
        else:
            self._to_script.put(True)
        try:
            failure = self._to_caller.get()
        except BaseException:
            self._interrupt()
            raise
        del self.client  # through it, a waiting thread would keep the task's model and the whole job alive
        if failure is not None:
            raise failure

    def _interrupt(self) -> None:
        """Signals reach only the main thread, so pass on Ctrl-C, or a site's news that the job has ended."""
        self.ended = True
        self.dismiss()
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(_Dismissed)
        )
        self._thread.join(_UNWIND_SECONDS)

    def _live(self, program: Callable[[], None]) -> None:
        _here.link = self
        failure: BaseException | None = None
        try:
            with contextlib.ExitStack() as stack:  # a new thread has neither of these settings
                if self._threads == 1:
                    stack.enter_context(single_threaded())
                if self.client.device.type == "cuda":
                    stack.enter_context(torch.cuda.device(self.client.device))
                program()
        except _Dismissed:
            pass
        except SystemExit as exit:
            failure = exit if exit.code else None
        except BaseException as error:
            failure = error
        self.ended = True
        self._to_caller.put(failure)

    def await_task(self) -> bool:
        """On the script's thread: whether there is a task to answer."""
        if self.received is None and self._coming is None and not self._over:
            if not self._dismissed:
                self._to_caller.put(None)
            if self._dismissed or not self._to_script.get():
                raise _Dismissed
        if self._coming is not None:
            (self.task_name, self.received), self._coming = self._coming, None
            self._base = self.received.snapshot()
            self.client.reseed()  # here, so that a turn's draws do not depend on whether it also set the script up
        if self.received is None:
            self._asked_after_the_end += 1
            if self._asked_after_the_end > 100:  # a loop that takes None for a timeout
                raise _Dismissed
        return self.received is not None

    def answer(self, model: FLModel) -> None:
        """On the script's thread. The values are copied now, since the script goes on."""
        if self.received is None:
            raise RuntimeError("there is no task to answer: call receive() before each send()")
        if not isinstance(model, FLModel):
            raise TypeError(f"send() takes an FLModel, not a {type(model).__name__}")
        if model.params is None and model.metrics is None and not model.extras:
            raise ValueError("the model to send has neither params nor metrics")
        self._reply = checked_result(model, self._base.params, 1 if self.client.data is None else len(self.client.data))
        self.received, self._base = None, FLModel()

    def leave(self) -> None:
        """On the script's thread: take no more tasks."""
        self._over, self._coming, self.received = True, None, None
