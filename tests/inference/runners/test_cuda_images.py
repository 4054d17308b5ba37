"""Images on the GPU's runner. Without a GPU, its kernels run in Triton's interpreter."""

import pytest

from benchmarks.vision import VISION_FAMILIES, save_tiny_vision
from inference.interface.options import EngineOptions
from inference.local.loading import load_engine
from inference.runners.cuda import CudaRunner
from tests.inference.kernels.devices import DEVICE, ON_GPU, slow_without_a_gpu
from tests.inference.local.test_images import CHATS, finish_beside, generate, request_for
from tests.inference.rigs import spoil
from tests.inference.runners.test_cuda_runner import NEW_TOKENS, on_the_gpus_runner  # noqa: F401


@slow_without_a_gpu
@pytest.mark.parametrize("family", VISION_FAMILIES if ON_GPU else ["gemma3", "qwen3_5"])
def test_greedy_tokens_are_transformers_own_in_a_mixed_batch_and_from_the_cache(family, tmp_path):
    source, chats = save_tiny_vision(tmp_path, family), CHATS if ON_GPU else CHATS[:2]
    expected = {str(at): generate(source, tmp_path, each, tokens=NEW_TOKENS).tokens for at, each in enumerate(chats)}
    sizes = {"kv_cache_tokens": 1024, "max_sequences": 4, "step_tokens": 64}
    engine, _ = load_engine(EngineOptions(str(tmp_path), device=str(DEVICE), dtype="float32", **sizes))
    assert isinstance(engine.model, CudaRunner) and "without graphs" not in engine.model.description
    engine.overlap = True
    spoil(engine.model)
    for _ in range(2):
        requests = [request_for(engine, each, str(at), tokens=NEW_TOKENS) for at, each in enumerate(chats)]
        assert finish_beside(engine, requests) == expected
