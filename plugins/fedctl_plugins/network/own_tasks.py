"""Starts what runs the server's own tasks: building models, and scoring them if the test set is on this machine."""

import itertools
from dataclasses import replace

from fedctl import ExecutorContext, JobCancelledError, JobError, LocalExecutor, Setup, SpecError
from fedctl_plugins.network.agreement import paths_in


def start_for_server(local: LocalExecutor, context: ExecutorContext) -> Setup:
    """The job's data need not be here: it may exist only at the sites."""
    workload, local.only = context.workload, []
    if workload.data is not None:
        paths = itertools.chain.from_iterable(map(paths_in, workload.data.loader.options.values()))
        if all(path.exists() for path in paths):
            try:
                return local.start(context)
            except JobCancelledError:
                raise
            except (SpecError, JobError) as error:
                local.close(completed=False)
                cause = str(error).splitlines()[-1]
                context.emit("log", level="warning", message=f"trying without data on the server, after: {cause}")
    return local.start(replace(context, workload=replace(workload, data=None, own_data={})))
