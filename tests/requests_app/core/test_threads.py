import asyncio
import threading

from requests_app.core.fair_queue import FairQueue, owner
from requests_app.core.threads import Threads


def start(pool, user, *job):
    async def run():
        owner.set(user)
        return await pool.run(*job)

    return asyncio.create_task(run())


def test_two_floods_leave_a_thread_for_a_third_user():
    async def scenario():
        pool, go_on = Threads("test", 4, per_owner=2), threading.Event()
        floods = [start(pool, user, go_on.wait) for user in [1] * 10 + [2] * 10]
        try:
            assert await asyncio.wait_for(start(pool, 3, owner.get), 30) == 3
            assert not any(job.done() for job in floods)
        finally:
            go_on.set()
        await asyncio.gather(*floods)

    asyncio.run(scenario())


def test_a_job_that_is_cancelled_while_it_waits_never_runs():
    async def scenario():
        pool, go_on, ran = Threads("test", 1), threading.Event(), []
        jobs = [start(pool, 1, go_on.wait), start(pool, 1, ran.append, "cancelled"), start(pool, 1, ran.append, "kept")]
        await asyncio.sleep(0)
        jobs[1].cancel()
        await asyncio.wait([jobs[1]])
        go_on.set()
        await jobs[2]
        return ran

    assert asyncio.run(scenario()) == ["kept"]


def serve(queue, count):
    served = []
    for _ in range(count):
        user, seconds = queue.pop()
        queue.charge(user, seconds)
        served.append(user)
    return served


def test_users_share_time_and_not_turns():
    queue = FairQueue()
    for _ in range(20):
        queue.push("slow", 4)
        queue.push("quick", 1)
    assert serve(queue, 15).count("slow") == 3


def test_a_user_who_was_idle_has_saved_up_no_time():
    queue = FairQueue()
    for _ in range(100):
        queue.push("busy", 1)
    serve(queue, 50)
    for _ in range(50):
        queue.push("new", 1)
    assert serve(queue, 10).count("busy") in (4, 5)
