"""GGUF files, from their bytes to an engine's logits."""

import json
import shutil

import numpy as np
import pytest
import torch

from benchmarks import gguf_files
from benchmarks.gguf_files import TOKENS, save
from benchmarks.models import tiny
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.local.loading import load_engine
from inference.weights.gguf.tokenizer import read_tokenizer
from tests.inference.rigs import logits_of, spread_between

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 1}
MIXED = {"": "Q4_K", "token_embd": "Q5_1", "attn_k": "F16", "attn_v": "Q6_K", "ffn_up": "Q5_K", "output": "Q6_K"}
PROMPT = [(7 * at) % len(TOKENS) for at in range(50)]
SAMPLE = "The  cat's 12345 naïve\tcafés, 🦩!\n\n  <|im_start|>user\nif (x>=10) {return;}  \n"


def model(model_type="llama", **config):
    return tiny(model_type, vocab_size=len(TOKENS), initializer_range=0.1, **config).eval().requires_grad_(False)


def load(path, **options):
    return load_engine(
        EngineOptions(str(path), **{"device": "cpu", "dtype": "float32", "kv_cache_tokens": 128} | options)
    )


def refusal(path, **options):
    with pytest.raises(ModelError) as caught:
        load(path, **options)
    return str(caught.value)


def distance(engine, source):
    return spread_between(logits_of(engine.model, PROMPT), source(torch.tensor([PROMPT])).logits[0, -1:])


@pytest.mark.parametrize(
    ("model_type", "kinds", "config"),
    [
        ("llama", MIXED, WIDE),
        ("llama", "Q4_0", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"": "Q8_0", "ffn_down": "BF16"}, {"intermediate_size": 100}),
        ("qwen2", "Q5_0", {}),
        ("qwen3", "Q8_0", {"head_dim": 64, "tie_word_embeddings": True}),
        ("smollm3", "Q4_1", {"num_hidden_layers": 4}),
    ],
)
def test_a_file_gives_the_logits_that_transformers_does_with_its_weights(tmp_path, model_type, kinds, config):
    source = model(model_type, **config)
    engine, _ = load(save(tmp_path / "m.gguf", source, kinds))
    assert "integer kernels" in engine.model.description
    assert distance(engine, source) < 0.06


@pytest.mark.parametrize("kind", [*gguf_files.QUANTIZED, {"": "Q4_0", "ffn_up": "F16", "attn_q": "BF16"}], ids=str)
def test_the_weights_take_little_more_memory_than_in_the_file(tmp_path, kind):
    path = save(tmp_path / "m.gguf", model(tie_word_embeddings=True, **WIDE), kind)
    assert 0.95 < load(path)[0].model.count_step_bytes() / path.stat().st_size < 1.05


@pytest.mark.parametrize(("kind", "fused"), [("F32", True), ("F16", False), ("BF16", False)])
def test_an_unquantized_file_runs_like_a_checkpoint(tmp_path, kind, fused):
    source = model(tie_word_embeddings=fused)
    engine, weights = load(save(tmp_path / "m.gguf", source, kind), fused=fused)
    assert (weights.quantization, engine.model.description.startswith("fused")) == (kind, fused)
    assert distance(engine, source) < 1e-4


@pytest.mark.parametrize("kind", ["llama3", "linear", "yarn"])
def test_rope_is_scaled_as_the_file_says(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 8.0}
    rope |= {"llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}.get(kind, {})
    source = model(rope_parameters=rope | {"original_max_position_embeddings": 64} if kind != "linear" else rope)
    factors = (model().model.rotary_emb.inv_freq / source.model.rotary_emb.inv_freq).numpy()
    settings = {"type": kind, "factor": 8.0, "original_context_length": 64}
    metadata = {f"llama.rope.scaling.{key}": value for key, value in settings.items() if kind != "llama3"}
    tensors = {"rope_freqs.weight": (factors, "F32") if kind == "llama3" else None}
    assert distance(load(save(tmp_path / "m.gguf", source, "F32", metadata, tensors))[0], source) < 1e-4


def test_the_template_the_end_tokens_and_the_defaults_are_the_files_own(tmp_path):
    path = save(tmp_path / "m.gguf", model(), "Q4_0", {"general.file_type": 15, "general.sampling.temp": 0.6})
    engine, weights = load(path)
    assert (engine.card.chat_template, engine.card.special_tokens["eos_token"]) == (gguf_files.TEMPLATE, "<|im_end|>")
    assert (engine.card.end_tokens, engine.card.defaults) == ([1, 2], {"temperature": 0.6})
    ids = engine.tokenizer.encode("<think>the<|eot_id|>").ids
    assert [TOKENS[each] for each in ids] == ["<s>", "<think>", "the", "<|eot_id|>"]
    assert engine.tokenizer.decode(ids) == "<think>the"
    assert (weights.quantization, weights.commit, EngineOptions(str(path)).name) == ("Q4_K_M", None, "m.gguf")
    assert load(shutil.copy(path, tmp_path / "renamed"))[1] == weights
    assert load(save(path, model(seed=1), "Q4_0"))[1].fingerprint != weights.fingerprint


def test_a_split_model_is_read_from_all_its_files(tmp_path):
    source = model()
    save(tmp_path / "m.gguf", source, "Q8_0", split_max_tensors=12)
    first, last = sorted(tmp_path.iterdir())
    assert distance(load(first)[0], source) < 0.06
    last.unlink()
    assert "m-00002-of-00002.gguf is not beside it" in refusal(first)


def test_smollms_tokenizer_is_rebuilt_from_its_vocabulary(tokenizer):
    stored = json.loads(tokenizer.to_str())
    tokens, added = sorted(stored["model"]["vocab"], key=tokenizer.token_to_id), tokenizer.get_added_tokens_decoder()
    fields = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "merges": map(" ".join, stored["model"]["merges"])}
    fields["token_type"] = [3 if number in added else 1 for number in range(len(tokens))]
    ours = read_tokenizer({f"tokenizer.ggml.{key}": value for key, value in fields.items()}).backend_tokenizer
    assert ours.encode(SAMPLE).ids == tokenizer.encode(SAMPLE).ids
    assert ours.decode(ours.encode(SAMPLE).ids, skip_special_tokens=False) == SAMPLE


def test_a_sentencepiece_vocabulary_merges_by_score_and_falls_back_on_bytes():
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -1, "▁a": -2}
    tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", *pieces]
    fields = {"model": "llama", "tokens": tokens, "scores": [0] * 4 + list(pieces.values()), "bos_token_id": 1}
    fields["token_type"] = [2, 3, 6, 6] + [1] * len(pieces)
    ours = read_tokenizer({f"tokenizer.ggml.{key}": value for key, value in fields.items()}).backend_tokenizer
    assert ours.encode("abc éab").tokens == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "ab"]
    assert ours.decode(ours.encode("abc éab").ids) == "abc éab"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "m.gguf is truncated: it has"),
        (lambda data: data[:1000], "ends in its header"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<html>" + data, "not a GGUF file"),
        (lambda data: data[:4] + b"\1" + data[5:], "GGUF version 1"),
        (lambda data: data[:-34] + b"\0\x7c" + data[-32:], "lm_head.weight has values that are not finite"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, cause):
    path = save(tmp_path / "m.gguf", model(), "Q8_0")
    path.write_bytes(damage(path.read_bytes().rstrip(b"\0")))  # without its padding
    assert cause in refusal(path)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "its architecture is mamba"),
        ({"general.type": "adapter"}, {}, "general.type is adapter"),
        ({"llama.expert_count": 8}, {}, "mixture of 8 experts"),
        ({"llama.block_count": None}, {}, "lacks llama.block_count"),
        ({"llama.rope.dimension_count": 16}, {}, "rotates 16 of a head's 32"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "scales RoPE by longrope"),
        ({"llama.feed_forward_length": 64}, {}, "has the shape [64, 96]"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "of the kind 'rwkv'"),
        ({"tokenizer.ggml.pre": "new"}, {}, "splits text as 'new'"),
        ({"tokenizer.ggml.merges": None}, {}, "lacks tokenizer.ggml.merges"),
        ({}, {"output.weight": (np.zeros((4, 84), np.uint8), "Q2_K")}, "output.weight has the type Q2_K"),
        ({}, {"blk.1.ffn_up.weight": None}, "lack weights that LlamaForCausalLM needs: model.layers.1.mlp.up_proj"),
        ({}, {"blk.0.ffn_post.weight": (np.ones(4, np.float32), "F32")}, "would ignore: blk.0.ffn_post.weight"),
    ],
)
def test_what_cannot_run_is_named(tmp_path, metadata, tensors, cause):
    assert cause in refusal(save(tmp_path / "m.gguf", model(), "Q8_0", metadata, tensors))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantize": "int4"}, "already quantized, as Q8_0"),
        ({"revision": "main"}, "--revision has no meaning for a file"),
        ({"fused": False}, "REINS_FUSED=0"),
        ({"dtype": "float16"}, "--dtype auto, float32 or bfloat16"),
    ],
)
def test_an_option_that_does_not_go_with_the_file_is_named(tmp_path, options, cause):
    assert cause in refusal(save(tmp_path / "m.gguf", model(), "Q8_0"), **options)


def test_a_missing_file_or_a_folder_of_files_is_explained(tmp_path):
    assert "no such file" in refusal(tmp_path / "m.gguf")
    save(tmp_path / "m.gguf", model(), "Q8_0")
    assert f"name that file, as in {tmp_path / 'm.gguf'}" in refusal(tmp_path)
