"""Checks every family and format on a GPU, and then measures each step and the whole stack. It downloads nothing."""

import multiprocessing
import os
import subprocess
import sys
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import joblib

from benchmarks.gpu import served, steps
from benchmarks.gpu.models import SHAPES, Subject

TESTS = (
    "tests/inference/runners/test_cuda_runner.py",
    "tests/inference/runners/test_cuda_adapters.py",
    "tests/inference/runners/test_cuda_images.py",
    "tests/inference/runners/test_formats_on_device.py",
    "tests/inference/kernels/test_cuda.py",
)
SUBJECTS = ("llama-8B", "llama-8B:fp8", "llama-8B:int4", "gemma3-4B", "qwen3-30B-A3B", "qwen3.5-9B", "granite-h-3B")
STAGES = ("checks", "steps", "served")


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    names = f"each is SHAPE or SHAPE:QUANTIZE. The shapes are {', '.join(SHAPES)}"
    parser.add_argument("--model", type=Subject.parse, nargs="+", default=[*map(Subject.parse, SUBJECTS)], help=names)
    parser.add_argument("--stage", choices=STAGES, nargs="+", default=STAGES)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16, 64, 256], help="sequences in a step")
    parser.add_argument("--kernels", action="store_true", help="list the kernels that take the most of each step")
    parser.add_argument("--rounds", type=int, default=1, help="of each workload")
    parser.add_argument("--device", default="cuda:0")
    options, started = parser.parse_args(), time.perf_counter()
    with ExitStack() as stack:
        # Each model gets a process, and these compile its kernels while the checks run. They then take turns.
        spawning = multiprocessing.get_context("spawn")
        workers = {each: stack.enter_context(ProcessPoolExecutor(1, spawning)) for each in options.model}
        warming = {each: worker.submit(steps.warm_up, each, options.device) for each, worker in workers.items()}
        is_right = "checks" not in options.stage or check()
        refusals = {each: future.result() for each, future in warming.items()}
        print(f"\nThat took {time.perf_counter() - started:.0f} s.")
        for subject, refusal in refusals.items():
            if refusal:
                print(f"{subject} cannot run here: {refusal}")
                workers.pop(subject).shutdown()
        if "steps" in options.stage:
            print("\nMilliseconds for a step on the GPU, and in brackets on the host.\n")
            print_head("model", *(f"batch of {each}" for each in options.batch), f"prompt of {steps.PROMPT_TOKENS}")
            for subject, worker in workers.items():
                timing = worker.submit(steps.measure, subject, options.device, options.batch, options.kernels)
                print_steps(subject, timing.result())
                worker.shutdown()
    if "served" in options.stage:
        print("\nTokens a second through the whole stack.\n")
        print_head("model", *served.GPU_WORKLOADS, "seconds to start")
        for index, subject in enumerate(workers):
            rates, seconds, notes = served.measure(subject, options.device, options.rounds, is_thorough=not index)
            print_row(str(subject), *(f"{each:,.0f}" for each in (*rates, seconds)), end=f" {notes}\n")
    print(f"\nAll of it took {time.perf_counter() - started:.0f} s.")
    sys.exit(0 if is_right and workers else "A check failed, or no model could run.")


def check() -> bool:
    """The project's fixtures and their options are left out, because they need packages that these tests do not."""
    flags = "--noconftest", "-m", "not slow", "-q", "--tb=short", "--disable-warnings"
    command = [sys.executable, "-m", "pytest", *flags, f"--numprocesses={min(16, joblib.cpu_count())}", *TESTS]
    return (
        subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | {"PYTEST_ADDOPTS": ""}).returncode == 0
    )


def print_steps(subject: Subject, times: list[steps.StepTime]) -> None:
    print_row(str(subject), *(f"{each.device:.2f} ({each.host:.2f})" for each in times))
    for each in times:
        if each.kernels:
            print("   ", "; ".join(f"{name} {milliseconds:.2f}" for name, milliseconds in each.kernels), flush=True)


def print_head(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_row(*cells: str, end: str = "\n") -> None:
    print("|", " | ".join(cells), "|", end=end, flush=True)


if __name__ == "__main__":
    main()
