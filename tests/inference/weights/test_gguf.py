"""GGUF files, from their bytes to an engine's logits."""

import shutil

import numpy as np
import pytest
import torch

from benchmarks import gguf_files
from benchmarks.gguf_files import TOKENS, save
from benchmarks.models import ROPE_SWITCH, tiny
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.layers.skeleton import build_skeleton
from inference.local.loading import load_engine
from inference.weights.gguf.file import decode
from inference.weights.gguf.locating import GgufFiles
from inference.weights.gguf.model import GgufModel
from tests.inference.rigs import logits_of, spread_between

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 1}
MIXED = {"": "Q4_K", "token_embd": "Q5_1", "attn_k": "F16", "attn_v": "Q6_K", "ffn_up": "Q5_K", "output": "Q6_K"}
SMALL = {"": "Q3_K", "attn_q": "Q2_K", "attn_k": "Q5_0", "ffn_up_exps": "IQ4_XS", "ffn_down_exps": "MXFP4"}
_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
FAMILIES = gguf_files.FAMILIES | {
    "glm4": {"model_type": "glm4"},
    "granite-shared": {"model_type": "granitemoeshared", "shared_intermediate_size": 32, **_EXPERTS},
    "qwen2-moe": {
        "model_type": "qwen2_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
}
PATTERN = "attention.sliding_window_pattern"
ONES = np.ones(4, np.float32), "F32"
PROMPT = [(7 * at) % len(TOKENS) for at in range(70)]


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


def plain_distance(path, source):
    """The plain kernels do not round their inputs, so any difference is the reader's."""
    source.set_attn_implementation("eager")
    return distance(load(path, fused=False)[0], source)


@pytest.mark.parametrize("kind", gguf_files.QUANTIZED)
def test_a_type_is_decoded_exactly_as_the_gguf_package_does(kind):
    data = gguf_files.encode(torch.randn(600, 512) * torch.logspace(-4, 2, 600)[:, None], kind)
    matrix = decode(torch.from_numpy(data), kind)
    assert torch.equal(matrix.dequantize(), gguf_files.decode(data, kind))
    for values, supers in (matrix.scales, matrix.super_scales), (matrix.minimums, matrix.super_minimums):
        if supers is not None:
            steps = values.unflatten(1, (2, -1)) / supers[:, :, None]
            assert torch.equal(steps, steps.to(torch.int8).float())


def test_the_least_scales_of_mxfp4_are_not_zero():
    data = np.array([[exponent, *[0x7F] * 16] for exponent in range(3)], np.uint8)
    assert torch.equal(decode(torch.from_numpy(data), "MXFP4").dequantize(), gguf_files.decode(data, "MXFP4"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_gives_the_logits_that_transformers_does_with_its_weights(tmp_path, family):
    source = model(**FAMILIES[family])
    kinds = {"": "Q8_0", "attn_k": "F16", "ffn_gate_exps": "MXFP4", "ffn_up_exps": "MXFP4", "ffn_down_exps": "IQ4_NL"}
    assert plain_distance(save(tmp_path / "m.gguf", source, kinds), source) < 1e-4


def test_the_default_kernels_take_a_delta_nets_heads_in_the_files_order(tmp_path):
    source = model(**FAMILIES["qwen3.5"] | {"linear_num_value_heads": 8})
    engine, _ = load(save(tmp_path / "m.gguf", source, {"": "Q8_0", "ssm_out": "Q6_K", "ssm_beta": "F32"}))
    assert engine.model.description.startswith("fused") and distance(engine, source) < 0.08


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-moe", "granite-shared", "qwen3.5-moe"])
def test_experts_need_not_be_quantized(tmp_path, family):
    source = model(**FAMILIES[family])
    assert plain_distance(save(tmp_path / "m.gguf", source, "BF16"), source) < 1e-4


@pytest.mark.parametrize(
    ("kinds", "config"),
    [
        (MIXED, WIDE),
        (SMALL, WIDE | {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 2}),
        ("Q4_0", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ({"": "Q8_0", "ffn_down": "BF16"}, {"intermediate_size": 100}),
    ],
)
def test_the_default_kernels_take_any_mix_of_types(tmp_path, kinds, config):
    source = model(**config)
    assert distance(load(save(tmp_path / "m.gguf", source, kinds))[0], source) < 0.06


@pytest.mark.parametrize("kind", [*gguf_files.QUANTIZED, {"": "Q4_0", "ffn_up": "F16", "attn_q": "BF16"}], ids=str)
def test_the_weights_take_little_more_memory_than_in_the_file(tmp_path, kind):
    path = save(tmp_path / "m.gguf", model(tie_word_embeddings=True, **WIDE), kind)
    size = path.stat().st_size
    if kind in ("Q2_K", "Q3_K"):  # their codes are widened, which the check for room must know
        size = GgufModel(GgufFiles([path])).count_bytes(None, torch.bfloat16)
    assert 0.95 < load(path)[0].model.count_step_bytes() / size < 1.05


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_an_unquantized_file_runs_like_a_checkpoint(tmp_path, kind):
    source = model(tie_word_embeddings=kind == "F32")
    engine, weights = load(save(tmp_path / "m.gguf", source, kind), fused=kind == "F32")
    assert weights.quantization == kind
    assert distance(engine, source) < 1e-4


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_rope_is_scaled_as_the_file_says(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 8.0}
    yarn = {"original_max_position_embeddings": 64, "beta_fast": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5}
    source = model(rope_parameters=rope | yarn if kind == "yarn" else rope)
    assert plain_distance(save(tmp_path / "m.gguf", source, "F32"), source) < 1e-4


@pytest.mark.parametrize(
    ("family", "layers", "changes", "keys"),
    [
        ("gemma2", 46, {"query_pre_attn_scalar": 16}, [PATTERN, "rope.freq_base"]),
        ("gemma3", 62, {"query_pre_attn_scalar": 16}, [PATTERN, "rope.freq_base_swa"]),
        ("gpt-oss", 4, {}, [PATTERN, "rope.scaling.yarn_truncate"]),
        ("smollm3", 8, {"no_rope_layer_interval": 4}, ["attention.rope_pattern"]),
    ],
)
def test_settings_that_files_leave_out_are_the_real_models(tmp_path, family, layers, changes, keys):
    source = model(**FAMILIES[family] | changes | {"num_hidden_layers": layers, "layer_types": None})
    path = save(tmp_path / "m.gguf", source, "F32", {f"{family}.{key}": None for key in keys})
    found, expected = GgufModel(GgufFiles([path])).config.to_dict(), source.config.to_dict()
    for name in "layer_types", "query_pre_attn_scalar", "rope_parameters", "no_rope_layers":
        assert found.get(name) == expected.get(name)


@pytest.mark.parametrize(
    ("family", "metadata", "name"),
    [
        ("glm4-moe", {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}, "blk.2.nextn.enorm.weight"),
        ("gemma4", {}, "blk.3.attn_k_norm.weight"),  # this layer reads another's keys
    ],
)
def test_tensors_that_cannot_change_the_next_token_are_skipped(tmp_path, family, metadata, name):
    source = model(**FAMILIES[family])
    assert plain_distance(save(tmp_path / "m.gguf", source, "F32", metadata, {name: ONES}), source) < 1e-4


def test_longrope_has_its_factors_for_long_sequences_too(tmp_path):
    source = model(**FAMILIES["phi3"])
    config = GgufModel(GgufFiles([save(tmp_path / "m.gguf", source, "F32")])).config
    ours, theirs = build_skeleton(config, torch.float32).model.rotary_emb, source.model.rotary_emb
    for length in ROPE_SWITCH, ROPE_SWITCH + 1:
        arguments = torch.empty(0), torch.arange(length)[None]
        torch.testing.assert_close(ours(*arguments), theirs(*arguments))


def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path):
    path = save(tmp_path / "m.gguf", model(), "Q8_0")
    source = GgufModel(GgufFiles([path]))
    tensors = source.tensors(build_skeleton(source.config, torch.float32))
    save(path, model(seed=1), "Q8_0")
    for step in source.identify, lambda: tensors["lm_head.weight"].read(torch.device("cpu")):
        with pytest.raises(ModelError, match=r"m\.gguf changed while it was being read"):
            step()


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
        ({"llama.expert_count": 8}, {}, "lacks llama.expert_used_count"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv differs from layer to layer"),
        ({"llama.attention.causal": False}, {}, "its attention is not causal"),
        ({"llama.rope.dimension_sections": [8, 4, 4, 0]}, {}, "scales RoPE by llama.rope.dimension_sections"),
        ({"llama.rope.scaling.attn_factor": 2.0}, {}, "scales RoPE by llama.rope.scaling.attn_factor"),
        ({"llama.block_count": None}, {}, "lacks llama.block_count"),
        ({"llama.rope.dimension_count": 16}, {}, "rotates 16 of a head's 32"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "scales RoPE by longrope"),
        ({"llama.feed_forward_length": 64}, {}, "has the shape [64, 96]"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "of the kind 'rwkv'"),
        ({"tokenizer.ggml.pre": "new"}, {}, "splits text as 'new'"),
        ({"tokenizer.ggml.merges": None}, {}, "lacks tokenizer.ggml.merges"),
        ({}, {"output.weight": (np.zeros((4, 82), np.uint8), "IQ2_S")}, "output.weight has the type IQ2_S"),
        ({}, {"blk.1.ffn_up.weight": None}, "lack weights that LlamaForCausalLM needs: model.layers.1.mlp.up_proj"),
        ({}, {"blk.0.ffn_post.weight": ONES}, "would ignore: blk.0.ffn_post.weight"),
    ],
)
def test_what_cannot_run_is_named(tmp_path, metadata, tensors, cause):
    assert cause in refusal(save(tmp_path / "m.gguf", model(), "Q8_0", metadata, tensors))


@pytest.mark.parametrize(
    ("family", "kinds", "metadata", "cause"),
    [
        ("granite", "F32", {"granite.rope.scaling.finetuned": False}, "a Granite without RoPE"),
        ("glm4-moe", "F32", {"glm4moe.expert_gating_func": 1}, "does not use a sigmoid"),
        ("gpt-oss", {"": "Q8_0", "ffn_up_exps": "Q4_0"}, {}, "ffn_up_exps.weight have different types"),
    ],
)
def test_a_variant_of_a_family_that_cannot_run_is_named(tmp_path, family, kinds, metadata, cause):
    assert cause in refusal(save(tmp_path / "m.gguf", model(**FAMILIES[family]), kinds, metadata))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantize": "int4"}, "already quantized, as Q8_0"),
        ({"revision": "main"}, "--revision has no meaning for a file"),
    ],
)
def test_an_option_that_does_not_go_with_the_file_is_named(tmp_path, options, cause):
    assert cause in refusal(save(tmp_path / "m.gguf", model(), "Q8_0"), **options)


def test_a_missing_file_or_a_folder_of_files_is_explained(tmp_path):
    assert "no such file" in refusal(tmp_path / "m.gguf")
    save(tmp_path / "m.gguf", model(), "Q8_0")
    assert f"name that file, as in {tmp_path / 'm.gguf'}" in refusal(tmp_path)
