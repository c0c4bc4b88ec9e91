"""Starts what runs the server's own tasks: building models, and scoring them if the test set is on this machine."""

import itertools
from dataclasses import replace

from fedctl import ExecutorContext, JobCancelledError, JobError, LocalExecutor, Setup, SpecError
from fedctl_plugins.network.agreement import paths_in
from fedctl_plugins.network.sharing import able_to_fingerprint, fingerprint_task


def start_for_server(local: LocalExecutor, context: ExecutorContext) -> tuple[Setup, str | None]:
    """Also gives the fingerprint of the job's data. That need not be here: it may exist only at the sites."""
    workload, local.only = context.workload, []
    if workload.data is not None:
        paths = itertools.chain.from_iterable(map(paths_in, workload.data.loader.options.values()))
        if all(path.exists() for path in paths):
            try:
                setup = local.start(replace(context, workload=able_to_fingerprint(workload)))
                return setup, _fingerprint(local, context)
            except JobCancelledError:
                raise
            except (SpecError, JobError) as error:
                local.close(completed=False)
                cause = str(error).splitlines()[-1]
                context.emit("log", level="warning", message=f"trying without data on the server, after: {cause}")
    return local.start(replace(context, workload=replace(workload, data=None, own_data={}))), None


def _fingerprint(local: LocalExecutor, context: ExecutorContext) -> str | None:
    local.submit([fingerprint_task()], 0)
    while not (outcomes := local.wait(None)):
        context.check_cancelled()
    return outcomes[0].result.meta["fingerprint"] if outcomes[0].result else None
