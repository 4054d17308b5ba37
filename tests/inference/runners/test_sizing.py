"""How the KV cache is sized, for the shapes of real models on a simulated 80 GB card."""

from types import SimpleNamespace

import pytest
import torch
from transformers import GptOssConfig, LlamaConfig

from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.kernels.interface import CacheSpec, ConvolutionSpec, ScanSpec
from inference.models.hardware import GIB
from inference.runners import sizing
from inference.scheduler.managers import WindowManager

CONFIG = LlamaConfig(max_position_embeddings=2**17, vocab_size=2**18)
GEMMA3_27B = [CacheSpec(16, 128, 128)] * 10 + [CacheSpec(16, 128, 128, 1024)] * 52
GPT_OSS_120B = [CacheSpec(8, 64, 64), CacheSpec(8, 64, 64, 128)] * 18
MISTRAL = [CacheSpec(8, 128, 128, 4096)] * 32
QWEN35_27B = {
    "specs": [CacheSpec(4, 256, 256)] * 16,
    "states": [ConvolutionSpec(10240, 4), ScanSpec(16, 128, 48, 128)] * 48,
}


@pytest.fixture
def size(monkeypatch):
    def size(specs, free_gib, config=CONFIG, states=(), **options):
        """Returns the sizes, the bytes that they take, and the scheduler's cache."""
        monkeypatch.setattr(sizing, "free_memory", lambda device: free_gib * GIB)
        model = SimpleNamespace(
            device=torch.device("cuda"), dtype=torch.bfloat16, cache_specs=specs, state_specs=states
        )
        sizes = sizing.choose_sizes(EngineOptions(**options), model, config)
        slots = [sizes.window_tokens if spec.window else sizes.cache_tokens for spec in specs]
        taken = sum(2 * spec.elements_per_token * count for spec, count in zip(specs, slots, strict=True))
        return sizes, taken, sizing.build_cache(sizes, model, config)

    return size


def without_windows(specs):
    return [CacheSpec(spec.heads, spec.key_size, spec.value_size) for spec in specs]


@pytest.mark.parametrize("specs", [GEMMA3_27B, GPT_OSS_120B, MISTRAL])
def test_windows_give_more_context_in_the_same_memory(size, specs):
    (sizes, taken, _), (plain, plain_taken, _) = size(specs, 10), size(without_windows(specs), 10)
    assert sizes.max_length > 1.2 * plain.max_length or sizes.cache_tokens > 1.5 * plain.cache_tokens
    assert taken == pytest.approx(plain_taken, rel=0.01)


def test_a_model_that_nearly_fills_the_card_gets_its_whole_context_and_room_for_a_step(size):
    config = GptOssConfig()
    sizes, taken, _ = size(GPT_OSS_120B, 17, config)
    assert sizes.max_length == 2**17 and sizes.window_tokens > sizes.max_sequences * 160
    assert 17 * GIB - taken > 0.99 * (sizing.GRAPH_BYTES + sizing.step_bytes(config, sizes.step_tokens, 256))


def test_a_context_that_is_asked_for_takes_memory_from_the_windows(size):
    (usual, taken, _), (asked, asked_taken, _) = size(GEMMA3_27B, 20), size(GEMMA3_27B, 20, max_model_len=2**17)
    assert usual.max_length < asked.max_length == 2**17 and asked_taken == pytest.approx(taken, rel=0.01)
    assert usual.window_tokens > asked.window_tokens >= WindowManager.most_tokens(1024)


@pytest.mark.parametrize(("tokens", "window_tokens"), [(1024, 1024), (100_000, 17_024)])
def test_with_a_given_size_the_windows_get_no_more_than_they_can_use(size, tokens, window_tokens):
    sizes, _, _ = size(GEMMA3_27B, 70, kv_cache_tokens=tokens, max_sequences=4, step_tokens=4352)
    assert (sizes.cache_tokens, sizes.window_tokens) == (tokens, window_tokens)


def test_a_window_that_no_sequence_outgrows_gets_no_blocks_of_its_own(size):
    sizes, _, cache = size(MISTRAL, 20, max_model_len=4096)
    assert (sizes.window_tokens, len(cache.managers)) == (sizes.cache_tokens, 1)


def test_recurrent_states_get_a_third_of_the_memory_and_fewer_sequences_run(size):
    sizes, taken, cache = size(free_gib=24, **QWEN35_27B)
    states = 4 * sum(spec.elements for spec in QWEN35_27B["states"]) * cache.states.pool.total
    assert 7.8 * GIB < states <= 8 * GIB and states + taken < 22 * GIB
    assert (sizes.max_sequences, sizes.saved_states, sizes.max_length) == (36, 18, 2**17)


def test_sequences_that_are_asked_for_get_their_states_or_are_refused(size):
    assert size(free_gib=24, max_sequences=64, **QWEN35_27B)[0].state_slots == 80
    with pytest.raises(ModelError, match=r"recurrent states need 46\.8 GiB.*lower --max-sequences"):
        size(free_gib=24, max_sequences=256, **QWEN35_27B)
