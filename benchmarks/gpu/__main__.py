"""Checks every family and format on a GPU, and then measures each step and the whole stack. It downloads nothing."""

import gc
import multiprocessing
import subprocess
import sys
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import joblib
import torch

from benchmarks.gpu import served, steps
from benchmarks.gpu.models import SHAPES, Subject
from inference.interface.errors import ModelError
from inference.models.hardware import choose_device

TESTS = ("tests/inference/runners/test_cuda_runner.py", "tests/inference/kernels/test_cuda.py")
SUBJECTS = ("llama-8B", "llama-8B:fp8", "llama-8B:int4", "gemma3-4B", "qwen3-30B-A3B")
STAGES = ("checks", "steps", "served")
WARM_UP_LAYERS = 6  # enough for each kind of layer that these models have
PROMPT_TOKENS = 1024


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
        warming = {each: worker.submit(warm_up, each, options.device) for each, worker in workers.items()}
        is_right = "checks" not in options.stage or check()
        refusals = {each: future.result() for each, future in warming.items()}
        print(f"\nThat took {time.perf_counter() - started:.0f} s.")
        for subject, refusal in refusals.items():
            if refusal:
                print(f"{subject} cannot run here: {refusal}")
                workers.pop(subject).shutdown()
        if "steps" in options.stage:
            print("\nMilliseconds for a step on the GPU, and in brackets on the host.\n")
            print_head("model", *(f"batch of {each}" for each in options.batch), f"prompt of {PROMPT_TOKENS}")
            for subject, worker in workers.items():
                worker.submit(print_steps, subject, options.device, options.batch, options.kernels).result()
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
    """The project's fixtures are left out, because they need packages that these tests do not."""
    flags = "--noconftest", "-p", "no:django", "-m", "not slow", "-q", "--tb=short", "--disable-warnings"
    command = [sys.executable, "-m", "pytest", *flags, f"--numprocesses={min(16, joblib.cpu_count())}", *TESTS]
    return subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 0


def warm_up(subject: Subject, device_name: str) -> str | None:
    """Returns the reason if the machine cannot run the model."""
    try:
        device = choose_device(device_name)
    except ModelError as error:
        return str(error)
    if refusal := steps.find_obstacle(subject, device):
        return refusal
    steps.load(subject, device, WARM_UP_LAYERS)
    gc.collect()
    torch.cuda.empty_cache()
    return None


def print_steps(subject: Subject, device_name: str, batches: list[int], with_kernels: bool) -> None:
    engine = steps.load(subject, choose_device(device_name))
    times = [steps.time_decoding(engine, batch, with_kernels) for batch in batches]
    times.append(steps.time_prompt(engine, PROMPT_TOKENS, with_kernels))
    print_row(str(subject), *(f"{each.device:.2f} ({each.host:.2f})" for each in times))
    for each in times * with_kernels:
        print("   ", "; ".join(f"{name} {milliseconds:.2f}" for name, milliseconds in each.kernels), flush=True)


def print_head(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_row(*cells: str, end: str = "\n") -> None:
    print("|", " | ".join(cells), "|", end=end, flush=True)


if __name__ == "__main__":
    main()
