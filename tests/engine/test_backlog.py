"""What becomes of the tasks of a worker that a failed kernel has ruined."""

from types import SimpleNamespace

from fedctl.backlog import Backlog


def running(*cohorts):
    backlog = Backlog()
    for cohort in cohorts:
        backlog.add([SimpleNamespace(id=number, client=number) for number in cohort], priority=0)
    return backlog, backlog.take(len(cohorts))


def test_a_lone_task_takes_the_blame():
    backlog, interrupted = running([7])
    [outcome] = backlog.isolate(interrupted, "index out of range")
    assert outcome.error == "index out of range"
    assert backlog.take() == []


def test_several_tasks_run_again_one_at_a_time():
    backlog, interrupted = running([1, 2], [3])
    assert backlog.isolate(interrupted, "index out of range") == []
    batches = [backlog.take(most=10) for _ in range(4)]
    assert [[task.id for queued in batch for task in queued.cohort] for batch in batches] == [[1], [2], [3], []]
