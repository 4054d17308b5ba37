"""Times /update_weights_from_disk beside reading the same file, and times going to sleep and waking."""

import os
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from statistics import median

import httpx
import psutil
import torch
from safetensors.torch import load_file, save_file

from benchmarks.deployment import temporary_deployment
from benchmarks.models import SMOL
from inference.models import checkpoint

ROUNDS = 5


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.swaps", description=__doc__)
    parser.add_argument("--model", default=SMOL, help="a checkpoint of one file")
    model = parser.parse_args().model
    tensors = {name: each.float() for name, each in load_file(checkpoint.locate(model) / "model.safetensors").items()}
    with temporary_deployment("sqlite") as deployment:
        headers = {"Authorization": f"Bearer {deployment.new_key('bench', '--operator')}"}
        process, found = deployment.start("serve", "--port=0", f"--model={model}", ready=r"curl (http://[^/]+)")
        client, file = (
            httpx.Client(base_url=found[1], headers=headers, timeout=None),
            deployment.folder / "new.safetensors",
        )
        steps: dict[str, Callable[[], object]] = {
            "a swap": lambda: client.post(
                "/update_weights_from_disk", json={"model_path": str(file)}
            ).raise_for_status(),
            "reading the file from memory": file.read_bytes,
            "reading the file from the disk": file.read_bytes,
            "going to sleep": lambda: client.post("/sleep").raise_for_status(),
            "waking": lambda: client.post("/wake_up").raise_for_status(),
        }
        times: dict[str, list[tuple[float, int]]] = {name: [] for name in steps}
        for _ in range(ROUNDS):
            save_file({name: each + 1e-4 * torch.randn(each.shape[-1]) for name, each in tensors.items()}, file)
            for name, step in steps.items():
                _write_out(file, evicts="disk" in name)
                started = time.perf_counter()
                step()
                seconds, children = time.perf_counter() - started, psutil.Process(process.pid).children(recursive=True)
                times[name].append((seconds, sum(each.memory_info().rss for each in children)))
        print(f"The file has {file.stat().st_size / 1e6:.0f} MB.")
    for name, rounds in times.items():
        seconds, memory = map(median, zip(*rounds, strict=True))
        print(f"{name}: {seconds:.2f} s, and the server then holds {memory / 1e9:.2f} GB")


def _write_out(file: Path, evicts: bool) -> None:
    os.sync()
    if evicts:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    main()
