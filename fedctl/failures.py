"""Turns whatever ended a job into the error that its caller gets."""

import errno
import traceback
from collections.abc import Callable

from fedctl.errors import JobCancelledError, JobError, SpecError

CRASHED = "the job failed:"  # begins the message of an error that nobody raised on purpose
_ABOVE_USER_CODE = (__name__, "fedctl.jobrun")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Cancelled(BaseException):
    """Not an Exception, so that a workflow cannot swallow it."""


def first_of(*failures: BaseException | None) -> BaseException | None:
    return next((failure for failure in failures if failure is not None), None)


def failure_of(step: Callable[[], object]) -> BaseException | None:
    try:
        step()
    except Cancelled as error:
        release_frames(error)
        return JobCancelledError("the job was cancelled")
    except (JobError, SpecError) as error:
        release_frames(error)
        return error
    except (Exception, SystemExit) as error:
        if message := no_room_message(error):
            release_frames(error)
            return JobError(message)
        return _crash(error)  # its frames stay whole, for a debugger
    except BaseException as error:  # the caller's own, such as KeyboardInterrupt: raised once the workers are gone
        return error
    return None


def no_room_message(error: BaseException) -> str | None:
    """What to say of a full disk, or a limit on files' sizes. Any line can meet one, so a traceback is no help."""
    if not (isinstance(error, OSError) and error.errno in _NO_ROOM):
        return None
    return f"cannot write {error.filename or 'a file'}: {error.strerror}; make room, and try again"


def _crash(error: BaseException) -> JobError:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__") in _ABOVE_USER_CODE:
        frames = frames.tb_next
    failure = JobError(f"{CRASHED}\n{''.join(traceback.format_exception(None, error, frames)).rstrip()}")
    failure.__cause__ = error
    return failure


def release_frames(error: BaseException | None) -> None:
    """An error's frames hold models, and pluggy's hold the error, so they would stay until a full collection."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
