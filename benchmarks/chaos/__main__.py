import asyncio
import sys
import time
from argparse import ArgumentParser
from collections import Counter

from benchmarks.chaos.audit import violations
from benchmarks.chaos.run import Run
from benchmarks.deployment import SETUPS, sabotage, temporary_deployment
from benchmarks.models import save_tiny


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.chaos", description="Exits with 1 if a promise was broken.")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--setup", choices=SETUPS, default="postgresql")
    parser.add_argument("--model", help="a Hugging Face id or a folder (default: a tiny Llama with random weights)")
    parser.add_argument(
        "--plant", choices=["leak", "unrecorded"], help="put a bug in the engines, to see the audit catch it"
    )
    options = parser.parse_args()
    if not 0 < options.faults <= options.requests:
        parser.error("--faults must be from 1 to the number of requests")

    started = time.monotonic()
    with temporary_deployment(options.setup, **sabotage(options.plant) if options.plant else {}) as deployment:
        run = Run(deployment, options.model or save_tiny(deployment.folder / "tiny"), options.seed)
        evidence = asyncio.run(run.go(options.requests, options.faults))
    records = evidence.records.values()
    print(f"{len(evidence.clients)} clients, {len(records)} records, {time.monotonic() - started:.0f} s")
    print("Faults:", dict(run.injected))
    print("Endings:", dict(Counter(record["abort_reason"] or record["status"] for record in records)))
    print(f"Batches: {len(evidence.batches)}, of {evidence.lines_per_batch} lines. Events: {len(evidence.heard)}")
    print("Resumed on another attempt:", sum(record["attempts"] > 1 for record in records))
    print(
        "Joined by a retry:",
        sum(len({received.id for received in c.received}) < len(c.received) for c in evidence.clients),
    )
    if found := violations(evidence):
        print(evidence.log, file=sys.stderr)
        print(*found[:20], sep="\n")
    print(f"{len(found)} violations")
    sys.exit(bool(found))


main()
