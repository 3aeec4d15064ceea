from local_engine.protocol import MAX_ACTIVE, Failed, Finished, Text
from local_engine.scheduler import Scheduler


def steps(job_id, count):
    yield from [Text(job_id, "x")] * count
    yield Finished(job_id, "end", count)


def test_active_jobs_take_turns_and_the_rest_wait_in_order():
    scheduler = Scheduler()
    for job_id in range(MAX_ACTIVE + 2):
        scheduler.add(job_id, steps(job_id, 0 if job_id == 1 else 9))
    assert [news.id for news in scheduler.run_round()] == [0, 1, 2, 3]
    scheduler.remove(2)
    assert [news.id for news in scheduler.run_round()] == [0, 3, 4, 5]


def test_one_jobs_fault_spares_the_others():
    def broken():
        yield None
        raise MemoryError

    scheduler = Scheduler()
    scheduler.add(1, broken())
    scheduler.add(2, steps(2, 9))
    assert [list(scheduler.run_round()) for _ in range(3)] == [
        [Text(2, "x")],
        [Failed(1, "fault", "MemoryError"), Text(2, "x")],
        [Text(2, "x")],
    ]
