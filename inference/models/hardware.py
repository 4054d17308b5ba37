"""Checks the machine, and chooses what the operator left open: the device, the threads and the dtype."""

import logging
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import joblib
import psutil
import torch

from inference.interface.errors import ModelError
from inference.kernels.cpu.target import HAS_BFLOAT16

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
GIB = 2**30
COMPILER_BYTES = 256 * 2**20  # for compiling the kernels and warming up
NO_FLOAT16 = ("gemma", "glm", "plamo")  # families whose activations overflow it
ROOT = Path("/")  # of /proc, /sys and /dev
PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
# For cgroup v2 and v1, by their names in /proc/self/cgroup: the mount, two files, and the prefix in memory.stat.
MEMORY_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def choose_device(name: str) -> torch.device:
    """`auto` means CUDA on any machine with an NVIDIA GPU, so one that torch cannot use is an error."""
    kind, _, index = name.partition(":")
    if name != "auto" and (kind not in ("cpu", "cuda") or (index and not index.isdecimal())):
        raise ModelError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if (cores := joblib.cpu_count()) < torch.get_num_threads():  # torch ignores a container's CPU quota
        torch.set_num_threads(cores)
    if kind == "cpu" or (kind == "auto" and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")):
        return CPU
    vendors = _gpu_vendors()
    if kind == "cuda" or "NVIDIA" in vendors:
        return _open_gpu(int(index or 0))
    for vendor in sorted(vendors):
        log.warning("This machine's %s GPU is not used. Reins supports only NVIDIA's, so it runs on the CPU.", vendor)
    return CPU


def _gpu_vendors() -> set[str]:
    """Reads the PCI bus as well as asking torch, because the bus lists a GPU even if it has no working driver."""
    vendors = {"Apple"} if torch.backends.mps.is_available() else set()
    if torch.cuda.is_available():
        vendors.add("AMD" if torch.version.hip else "NVIDIA")
    if (ROOT / "usr/lib/wsl/lib/nvidia-smi").exists():  # WSL hides the vendor, but mounts its Windows driver here
        vendors.add("NVIDIA")
    for device in ROOT.glob("sys/bus/pci/devices/*/class"):
        vendor = PCI_VENDORS.get(device.with_name("vendor").read_text().strip())
        if vendor and device.read_text().startswith("0x03"):  # the class of display and 3D controllers
            vendors.add(vendor)
    return vendors


def _open_gpu(index: int) -> torch.device:
    """Runs one torch kernel and starts Triton, so that a broken set-up fails before any weights are read."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        raise ModelError(f"torch sees no CUDA devices: {_diagnose_cuda(error)}, or pass --device cpu") from error
    if index >= torch.cuda.device_count():
        raise ModelError(f"--device is cuda:{index}, but torch sees {torch.cuda.device_count()} CUDA devices")
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)  # Triton, graphs and events use the current device
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        major, minor = torch.cuda.get_device_capability(device)
        raise ModelError(
            f"the GPU is sm_{major}{minor}, but torch was built for {', '.join(torch.cuda.get_arch_list())}; "
            "install a build for this GPU from pytorch.org, or pass --device cpu"
        ) from error
    if find_spec("triton"):  # some of torch's own operators use Triton, so it must work even without our kernels
        import triton

        try:
            triton.runtime.driver.active.get_current_target()  # the first use compiles a C extension
        except Exception as error:
            raise ModelError(
                "Triton cannot build its launcher; install a C compiler and Python's headers (gcc and python3-dev), "
                f"and see that ~/.triton or TRITON_CACHE_DIR is writable. It said: {error}"
            ) from error
    return device


def _diagnose_cuda(error: Exception) -> str:
    """The likely cause of torch's failure to initialise CUDA, and the cure."""
    reason = str(error).split(". ")[0]
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build (see docs/guides/serve.md)"
    if "too old" in reason:
        return f"{reason}; update it for CUDA {torch.version.cuda}, or install a torch built for an older CUDA"
    if not (ROOT / "proc/driver/nvidia").exists():
        return f"NVIDIA's kernel driver is not loaded ({reason}); install it and reboot"
    if not (ROOT / "dev/nvidiactl").exists():
        return "the driver is loaded, but /dev/nvidiactl is missing; start the container with --gpus all"
    return f"{reason}; check CUDA_VISIBLE_DEVICES and what nvidia-smi says"


def choose_dtype(name: str, saved: torch.dtype | None, device: torch.device, model_type: str = "") -> torch.dtype:
    """With `auto`, a 16-bit checkpoint stays 16-bit wherever the hardware computes that natively and safely."""
    overflows = any(family in model_type for family in NO_FLOAT16)
    if name == "float16" and overflows:
        log.warning("Models of the type %s often overflow float16. Requests that do so will fail.", model_type)
    if name != "auto":
        return getattr(torch, name)
    if saved not in (torch.bfloat16, torch.float16):
        return torch.float32
    if device.type != "cuda":
        return torch.bfloat16 if HAS_BFLOAT16 else torch.float32
    if torch.cuda.get_device_capability(device)[0] >= 8:
        return torch.bfloat16 if overflows else saved
    return torch.float32 if overflows else torch.float16


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def require_memory(weight_bytes: int, place: torch.device, advice: str) -> None:
    """Raises if the weights do not fit, since Linux would kill the process without a message.

    `advice` is the remedy that the error names. It is only an estimate: other programs can still take the memory.
    """
    if sys.platform != "linux":  # macOS swaps as much as it needs
        return
    needed, free = weight_bytes + COMPILER_BYTES, free_memory(place, with_swap=True)
    if needed > free:
        raise ModelError(
            f"loading it takes {needed / GIB:.1f} GiB of {place} memory, but {free / GIB:.1f} GiB is free; "
            f"free some, raise the container's limit, or choose {advice}"
        )


def free_memory(device: torch.device, with_swap: bool = False) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available + (psutil.swap_memory().free if with_swap else 0)
    return max(0, min([free, *_free_in_cgroups()]))


def _free_in_cgroups() -> list[int]:
    """What each memory limit on this process's cgroup, or on a parent of it, still allows. psutil ignores these."""
    listing, free = ROOT / "proc/self/cgroup", []
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in MEMORY_CGROUPS:
            continue
        mount, limit, usage, prefix = MEMORY_CGROUPS[controller]
        for level in Path(group), *Path(group).parents:
            folder = ROOT / mount / level.relative_to("/")
            # A container mounts only its own level, and a level without a limit says "max".
            with suppress(OSError, ValueError, KeyError):
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                page_cache = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])  # reclaimable
                free.append(int((folder / limit).read_text()) - int((folder / usage).read_text()) + page_cache)
    return free
