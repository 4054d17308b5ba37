"""The start-up checks, on fake /proc, /sys and /dev trees, with torch's CUDA calls patched."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig

from inference.interface.errors import ModelError, cause_of
from inference.interface.options import EngineOptions
from inference.kernels.interface import CacheSpec
from inference.local.loading import load_engine
from inference.models import hardware
from inference.models.hardware import CPU, GIB, choose_device, require_memory
from inference.runners.sizing import choose_sizes

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it checks a limit that only Linux has")

# How torch.cuda.init() fails, from torch's c10/cuda/CUDAFunctions.cpp and torch/cuda/__init__.py.
NO_CUDA = AssertionError("Torch not compiled with CUDA enabled")
NO_DRIVER = RuntimeError("Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU")
OLD_DRIVER = RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update your GPU")
NO_DEVICE = RuntimeError("No CUDA GPUs are available")

DRIVER = {"proc/driver/nvidia/version": ""}
DEVICE_FILE = {"dev/nvidiactl": ""}


def pci(vendor, kind="0x030200"):
    return {f"sys/bus/pci/devices/{vendor}/vendor": f"{vendor}\n", f"sys/bus/pci/devices/{vendor}/class": f"{kind}\n"}


NVIDIA = pci("0x10de")


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with 64 GiB free, no swap, no GPU and a CPU-only torch. Returns a function that adds files to it."""
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    monkeypatch.setattr(hardware.psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raising(NO_CUDA))
    monkeypatch.setattr(torch.version, "cuda", None)

    def add(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return add


@pytest.fixture
def gpu(machine, monkeypatch):
    """One GPU that torch can use, with no Triton."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    monkeypatch.setattr(hardware, "find_spec", lambda name: None)


def refusal(function, *arguments):
    with pytest.raises(ModelError) as caught:
        function(*arguments)
    return cause_of(caught.value)


@pytest.mark.parametrize("name", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("error", "files", "cause", "cure"),
    [
        (NO_CUDA, NVIDIA | DRIVER | DEVICE_FILE, "built without CUDA", "install a CUDA build"),
        (NO_CUDA, {"usr/lib/wsl/lib/nvidia-smi": ""}, "built without CUDA", "install a CUDA build"),
        (OLD_DRIVER, NVIDIA | DRIVER | DEVICE_FILE, "too old (found version 12040)", "update it for CUDA 13.0"),
        (NO_DRIVER, NVIDIA, "driver is not loaded", "install it"),
        (NO_DRIVER, NVIDIA | DRIVER, "/dev/nvidiactl is missing", "--gpus all"),
        (NO_DEVICE, NVIDIA | DRIVER | DEVICE_FILE, "No CUDA GPUs", "CUDA_VISIBLE_DEVICES"),
    ],
    ids=["cpu-wheel", "cpu-wheel-in-wsl", "old-driver", "no-driver", "container", "hidden"],
)
def test_an_nvidia_gpu_that_torch_cannot_use_stops_the_start(machine, monkeypatch, name, error, files, cause, cure):
    machine(files)
    monkeypatch.setattr(torch.cuda, "init", raising(error))
    monkeypatch.setattr(torch.version, "cuda", None if error is NO_CUDA else "13.0")
    message = refusal(choose_device, name)
    assert cause in message
    assert cure in message
    assert message.endswith("--device cpu")


@pytest.mark.parametrize(("name", "visible"), [("cpu", "0"), ("auto", ""), ("auto", "-1")])
def test_the_operator_can_choose_the_cpu_beside_a_gpu(machine, monkeypatch, caplog, name, visible):
    machine(NVIDIA)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (choose_device(name), caplog.text) == (CPU, "")


def test_an_nvidia_device_that_is_not_a_gpu_is_ignored(machine, caplog):
    machine(pci("0x10de", kind="0x060400"))  # a PCI bridge
    assert (choose_device("auto"), caplog.text) == (CPU, "")


def test_amd_and_apple_gpus_are_reported_as_unused(machine, monkeypatch, caplog):
    machine(pci("0x1002"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device("auto") == CPU
    assert "AMD GPU is not used" in caplog.text
    assert "Apple GPU is not used" in caplog.text


def test_a_rocm_build_uses_its_gpu_only_when_asked_to(gpu, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert choose_device("auto") == CPU
    assert "AMD GPU is not used" in caplog.text
    assert choose_device("cuda") == torch.device("cuda:0")


def test_a_working_gpu_is_chosen_and_a_missing_index_is_refused(gpu):
    assert choose_device("auto") == torch.device("cuda:0")
    assert "sees 1 CUDA devices" in refusal(choose_device, "cuda:1")


def test_a_gpu_that_torch_has_no_kernels_for_is_refused(gpu, monkeypatch):
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    monkeypatch.setattr(torch, "ones", raising(error))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    assert "is sm_61, but torch was built for sm_75, sm_80" in refusal(choose_device, "auto")


@pytest.mark.parametrize("fault", ["no compiler", "failing compiler", "unwritable cache"])
def test_triton_without_its_build_tools_stops_the_start(gpu, monkeypatch, tmp_path, fault):
    """Triton's own start-up runs, as far as its attempt to compile."""
    triton = pytest.importorskip("triton")
    monkeypatch.setattr(hardware, "find_spec", lambda name: triton)
    monkeypatch.setattr(triton.runtime, "driver", type(triton.runtime.driver)())
    monkeypatch.setattr("triton.backends.nvidia.driver.library_dirs", list)
    monkeypatch.setenv("TRITON_CACHE_DIR", os.devnull if fault == "unwritable cache" else str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if fault == "no compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif fault == "failing compiler":  # as gcc does without Python.h
        monkeypatch.setenv("CC", "false")
    message = refusal(choose_device, "auto")
    assert "install a C compiler and Python's headers" in message
    causes = {"no compiler": "find C compiler", "failing compiler": "'false'", "unwritable cache": "Not a directory"}
    assert causes[fault] in message


@linux_only
def test_threads_are_limited_to_the_cores_that_the_process_may_use(monkeypatch):
    allowed, limits = os.sched_getaffinity(0), []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", limits.append)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        choose_device("cpu")
    finally:
        os.sched_setaffinity(0, allowed)
    assert limits == [1]


def cgroup_v2(folder, limit):
    """A group that uses 3 GiB, of which 2 GiB are page cache."""
    files = {"max": limit, "current": 3 * GIB, "stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}\n"}
    return {f"sys/fs/cgroup/{folder}/memory.{name}": text for name, text in files.items()}


def cgroup_v1(limit):
    stat = f"active_file 0\ninactive_file 0\ntotal_active_file {GIB}\ntotal_inactive_file {GIB}\n"
    files = {"limit_in_bytes": limit, "usage_in_bytes": 3 * GIB, "stat": stat}
    return {f"sys/fs/cgroup/memory/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("listing", "files", "free"),
    [
        ("0::/", cgroup_v2("", 5 * GIB), 4),
        ("0::/", cgroup_v2("", "max"), 64),
        ("0::/slice/unit", cgroup_v2("slice/unit", "max") | cgroup_v2("slice", 5 * GIB), 4),
        ("4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc\n0::/", cgroup_v1(5 * GIB), 4),
        ("4:memory:/", cgroup_v1(2**63 - 4096), 64),
        (None, {}, 64),
    ],
    ids=["v2", "v2-unlimited", "v2-parent", "v1", "v1-unlimited", "macos"],
)
def test_the_kv_cache_takes_at_most_half_of_what_the_cgroup_allows(machine, listing, files, free):
    machine(files | ({"proc/self/cgroup": listing} if listing else {}))
    megabyte_a_token = SimpleNamespace(
        device=CPU, dtype=torch.float32, cache_specs=[CacheSpec(1024, 128, 128)], state_specs=[]
    )
    config = LlamaConfig(max_position_embeddings=2**20)
    assert choose_sizes(EngineOptions(), megabyte_a_token, config).cache_tokens == free * 1024 // 2


@linux_only
def test_a_model_must_fit_in_the_memory_of_its_device(machine, monkeypatch):
    machine({"proc/self/cgroup": "0::/"} | cgroup_v2("", 21 * GIB))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (8 * GIB, 8 * GIB))
    require_memory(13 * GIB, CPU, "less")
    assert "26.2 GiB of cpu memory, but 20.0 GiB is free" in refusal(require_memory, 26 * GIB, CPU, "less")
    on_gpu = refusal(require_memory, 13 * GIB, torch.device("cuda:0"), "less")
    assert "13.2 GiB of cuda:0 memory, but 8.0 GiB is free" in on_gpu


@linux_only
def test_loading_checks_the_memory_before_it_reads_any_weights(machine, tmp_path):
    machine({"proc/self/cgroup": "0::/", "model/model.safetensors": "not weights"} | cgroup_v2("", 5 * GIB))
    LlamaConfig().save_pretrained(tmp_path / "model")
    assert "but 4.0 GiB is free" in refusal(load_engine, EngineOptions(str(tmp_path / "model")))
