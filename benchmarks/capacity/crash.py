"""How long a stream pauses when its engine is killed."""

import asyncio
import os
import signal
import statistics
from itertools import pairwise

from benchmarks.calls import eventually
from benchmarks.capacity.chats import Client, chat
from benchmarks.capacity.gauges import Figures, Records
from benchmarks.capacity.serving import Checkout, deployed
from benchmarks.deployment import ENGINE_READY
from benchmarks.models import SMOL
from benchmarks.services import free_port

STEADY_SECONDS = 11  # the supervisor restarts an engine at once only if it has been ready for 10 s
ENGINE_PID = "SELECT pid FROM requests_app_process WHERE kind = 'engine' AND stopped_at IS NULL ORDER BY id DESC"


async def crash(setup: str, checkout: Checkout, kills: int) -> Figures:
    """Runs SmolLM2-135M under `reins serve`, and measures a stream's longest silence around each SIGKILL."""
    with deployed(setup, checkout) as deployment:
        key, port, gaps = deployment.new_key("user"), free_port(), []
        deployment.start("serve", f"--model={SMOL}", f"--port={port}", ready=ENGINE_READY)
        for _ in range(kills):
            await asyncio.sleep(STEADY_SECONDS)
            client = await Client.connect(f"http://127.0.0.1:{port}", key)
            client.send(chat(-1))
            await _until_tokens_flow(client)
            os.kill(Records(deployment).value(ENGINE_PID), signal.SIGKILL)
            await _until_tokens_flow(client)
            gaps.append(max(later - earlier for earlier, later in pairwise(client.token_times)))
            client.close()
    return {"gap_s": statistics.median(gaps), "kills": kills}


async def _until_tokens_flow(client: Client) -> None:
    """Waits for more reads than a dead engine's last commits could fill."""
    wanted = len(client.token_times) + 10

    async def have_come() -> bool:
        return len(client.token_times) >= wanted

    if not await eventually(have_come, 300):
        raise RuntimeError("the stream did not go on")
