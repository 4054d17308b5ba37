"""LoRA adapters on the GPU's runner, against peft. Without a GPU, the kernels run in Triton's interpreter."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

pytest.importorskip("triton")

from inference.interface.errors import ModelError
from inference.kernels.adapters import LowRank, Segment, band_rows
from inference.kernels.cuda import adapters
from inference.kernels.plain import adapters as plain
from tests.inference.kernels.devices import DEVICE, ON_GPU, slow_without_a_gpu
from tests.inference.peft_adapters import greedy, load_all, output_of, save_kinds, start, with_adapter
from tests.inference.rigs import assert_close, finish, small_source
from tests.inference.runners.test_cuda_runner import NEW_TOKENS, SMALLEST, STORY, on_the_gpus_runner, serve

__all__ = ["on_the_gpus_runner"]


@pytest.mark.parametrize(
    ("tokens", "dtype", "is_fp8"),
    [
        (23, torch.bfloat16 if ON_GPU else torch.float16, False),
        pytest.param(260, torch.float32, False, marks=slow_without_a_gpu),
        pytest.param(3, torch.float32, True, marks=slow_without_a_gpu),
    ],
)
def test_the_kernels_add_each_rows_own_adapter(tokens, dtype, is_fp8):
    if is_fp8 and ON_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the GPU has no FP8")
    torch.manual_seed(0)
    width, outputs = 600, {1: range(150), 2: range(150, 170)}

    def segments(**ranks):
        for number, rank in zip(outputs, ranks.values(), strict=True):
            if rank:
                down, up = torch.randn(rank, width) / width**0.5, torch.randn(len(outputs[number]), rank) / rank**0.5
                yield Segment(number, outputs[number], LowRank(down.to(dtype), up.to(dtype)))

    both = [list(segments(wide=37, narrow=1)), list(segments(wide=0, narrow=8))]
    placed = [adapters.to_device(*adapters.pack(each, 3, dtype), DEVICE) for each in both]
    chosen = np.array([1, 0, 2] + [1] * (tokens - 4) + [2])[:tokens]
    bands = band_rows(np.array([0, *(table.data_ptr() for table, _ in placed)])[chosen], adapters.BAND_ROWS)
    inputs = torch.randn(tokens, width).to(torch.float8_e4m3fn if is_fp8 else dtype)
    before, scales = torch.randn(tokens, 170).to(dtype), torch.rand(170) + 0.5 if is_fp8 else None

    added, found = torch.zeros(tokens, 170), before.to(DEVICE, copy=True)
    for number, own in enumerate(both, 1):
        plain.adapt(inputs.float(), added, torch.from_numpy(np.flatnonzero(chosen == number)), own)
    on_device = inputs.to(DEVICE), found, torch.from_numpy(bands).to(DEVICE)
    adapters.adapt(*on_device, range(1, 3), 150, dtype, None if scales is None else scales.to(DEVICE))
    assert_close(found, before + (added if scales is None else added / scales), dtype)
    assert torch.equal(found[1].cpu(), before[1])


@slow_without_a_gpu
def test_greedy_tokens_are_pefts_own_and_no_layer_is_compiled_again(tmp_path):
    source = small_source(**{} if ON_GPU else SMALLEST)
    engine, folders = serve(source), save_kinds(tmp_path, source)
    compiled, names = counters["stats"]["unique_graphs"], (None, *folders)
    expected = [greedy(with_adapter(source, folders.get(name)), STORY[:45], NEW_TOKENS) for name in names]
    sequences = [start(engine, "base", STORY[:45], None, NEW_TOKENS)]
    engine.step(), engine.step()
    load_all(engine, folders)  # while a step is on the device
    sequences += [start(engine, name, STORY[:45], name, NEW_TOKENS) for name in folders]
    engine.step(), engine.step(), engine.step()
    engine.scheduler._preempt(sequences[1])
    finish(engine)
    assert list(map(output_of, sequences)) == expected and len(set(map(tuple, expected))) == len(names)
    assert counters["stats"]["unique_graphs"] == compiled


@slow_without_a_gpu
def test_a_wrong_kernel_refuses_the_first_adapter(tmp_path, monkeypatch):
    source = small_source(**SMALLEST)
    monkeypatch.setattr(adapters, "adapt", lambda *arguments: None)
    with pytest.raises(ModelError, match="fail their check: the product with an adapter"):
        load_all(serve(source), save_kinds(tmp_path, source))
