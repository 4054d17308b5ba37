import asyncio
import threading

from requests_app.core.sharing import owner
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
