from contextlib import closing
from dataclasses import replace

import pytest
from support import FOREST

from stackrun.execution.members import plan_jobs
from stackrun.execution.queue import JobQueue, QueueEntry
from stackrun.execution.scheduler import Resources, Scheduler

ENDLESS = FOREST | {"name": "endless", "params": {"n_estimators": 10**6, "max_depth": 1}}


@pytest.mark.slow
def test_a_prefetched_job_uses_an_idle_worker_and_runs_once_or_is_cancelled(project):
    plan = project.prepare(base_models=["ridge", "decision_tree", ENDLESS]).plan
    ridge, tree, endless = (plan_jobs(candidate, plan.scope, False) for candidate in plan.candidates)
    with closing(Scheduler(plan.dataset, Resources(2))) as scheduler:
        scheduler.deadline = float("inf")  # so that it has workers
        scheduler.prefetch(tree[:1])
        assert all(scheduler.run(ridge[:1]) + scheduler.run(tree[:1]))
        assert scheduler.computed == 2
        scheduler.prefetch(endless[:1])
        assert all(scheduler.run(ridge[1:2]) + scheduler.run(tree[1:]))
        assert len(scheduler._backend.busy) == 1
        scheduler.prefetch([])
        assert (scheduler._backend.busy, scheduler.failures, scheduler.skipped) == ({}, {}, {})


@pytest.mark.parametrize(("later_job_count", "expected_names"), [(0, []), (1, []), (4, ["ridge"])])
def test_a_job_is_past_the_deadline_once_its_later_jobs_cannot_finish(
    project, monkeypatch, later_job_count, expected_names
):
    monkeypatch.setattr(QueueEntry, "elapsed", 10)
    plan, queue = project.prepare(base_models=["ridge"]).plan, JobQueue()
    job = replace(plan_jobs(plan.candidates[0], plan.scope, False)[0], later_job_count=later_job_count)
    queue.waiting.append(QueueEntry.from_job("key", job, 2))
    queue.start_next()
    assert queue.find_candidates_past_deadline(seconds_left=15, slot_count=2) == expected_names
