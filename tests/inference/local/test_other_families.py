"""A family that Reins has no code for gives transformers' logits, or is refused by name."""

import pytest
import torch

from inference.interface.errors import ModelError
from tests.inference.rigs import assert_close, engine_of, logits_of, small_source

PROMPT = list(range(3, 63))
HALF_WINDOWED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 32,
    "short_factor": [1.0] * 16,
    "long_factor": [2.0] * 16,
}


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("olmo2", {"sliding_window": 24}),  # the architecture ignores it
        ("phimoe", {"sliding_window": 24, "num_local_experts": 4}),  # only the mask has it
        ("modernbert-decoder", {"local_attention": 48, "head_dim": 16, "cls_token_id": 1, "sep_token_id": 2}),
        ("cohere2", HALF_WINDOWED),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_it_gives_the_logits_of_transformers(model_type, config):
    source = small_source(model_type, **config)
    found = logits_of(engine_of(source, kv_cache_tokens=64, fused=False).model, PROMPT)
    assert_close(found, source(torch.tensor([PROMPT]), use_cache=False).logits[0, -1:], torch.float32)


@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [
        ("roberta", {"is_decoder": True}, "counts positions from its padding token"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("llama4_text", {"intermediate_size_mlp": 96}, "chunked_attention"),
        ("llama4_text", {"intermediate_size_mlp": 96, "layer_types": ["full_attention"] * 2}, "scales its queries"),
        (
            "gemma3_text",
            HALF_WINDOWED
            | {"rope_parameters": {"full_attention": LONGROPE, "sliding_attention": {"rope_type": "default"}}},
            "longrope",
        ),
    ],
)
def test_it_is_refused_if_it_would_be_answered_wrongly(model_type, config, cause):
    with pytest.raises(ModelError, match=f"is not supported: .*{cause}.*--upstream"):
        engine_of(small_source(model_type, **config), kv_cache_tokens=64, fused=False)
