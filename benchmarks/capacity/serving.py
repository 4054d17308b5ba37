"""Starts the deployment that a workload measures, from this checkout or from another one."""

import os
import re
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import fake
from benchmarks.calls import ask, eventually, session
from benchmarks.capacity.gauges import Gauges
from benchmarks.deployment import Deployment, temporary_deployment

HERE = Path(__file__).resolve().parent
STREAMS = 256
STAND_IN_FLAGS = (
    f"--max-sequences={STREAMS}",
    "--max-model-len=32768",
    "--kv-cache-tokens=2000000",
)


@dataclass(frozen=True)
class Checkout:
    """The source that the servers run. The interpreter and the libraries are this process's."""

    root: Path = HERE.parents[1]
    stand_in: Path = HERE / "stand_in.py"


@dataclass(frozen=True)
class Server:
    url: str
    key: str  # an ordinary user's
    operator_key: str
    gauges: Gauges
    other_urls: list[str]  # of web processes that the gauges do not read


@contextmanager
def deployed(setup: str, checkout: Checkout, **variables: str) -> Iterator[Deployment]:
    """A deployment whose processes import Reins from the checkout. It prints their warnings when it ends."""
    paths = [variables.pop("PYTHONPATH", HERE / "probes"), checkout.root, checkout.root / "platform"]
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONSAFEPATH": "1", "REINS_DRAIN_SECONDS": "0"}
    with temporary_deployment(setup, **variables) as deployment:
        deployment.environment["PROBES_FOLDER"] = str(deployment.folder)
        try:
            yield deployment
        finally:
            for line in re.findall(r"(?:WARNING|ERROR) .{,200}", deployment.log)[:20]:
                print(line, file=sys.stderr)


@asynccontextmanager
async def serving(
    setup: str, checkout: Checkout, model: str, *flags: str, other_webs: int = 0, **variables: str
) -> AsyncIterator[Server]:
    """Starts a web process and an engine."""
    with deployed(setup, checkout, **variables) as deployment:
        keys = deployment.new_key("user"), deployment.new_key("operator", "--operator")
        web, url = deployment.start_web()
        other_urls = [deployment.start_web()[1] for _ in range(other_webs)]
        engine = deployment.start_engine(model, *flags)
        async with session(keys[0]) as http:

            async def is_ready() -> bool:
                return bool((await ask(http, f"{url}/v1/models"))["data"])

            await eventually(is_ready, 60)
            await ask(http, f"{url}/v1/completions", {"prompt": "Hello"})
        yield Server(url, *keys, Gauges(deployment, web.pid, engine.pid), other_urls)


def stand_in_variables(checkout: Checkout) -> dict[str, str]:
    tokenizer = str(fake.tokenizer_folder())
    return {"STAND_IN": str(checkout.stand_in), "TOKENIZER_FOLDER": tokenizer, "OMP_NUM_THREADS": "1"}
