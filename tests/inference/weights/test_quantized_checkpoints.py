"""Quantized checkpoints are decoded without loss, or are refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks.models import FAMILIES, TINY, tiny
from benchmarks.quantized_checkpoints import FORMATS, save
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.kernels.quantized import QuantizedMatrix
from inference.layers.skeleton import build_skeleton
from inference.weights.checkpoint import Checkpoint
from tests.inference.rigs import VOCABULARY, small_source
from tests.inference.weights.folders import assert_holds, assert_serves, configure, joined, read_all, rewrite

UP = "model.layers.0.mlp.up_proj"
FOR_LINEAR_LAYERS = [name for name in FORMATS if name != "mxfp4"]


def saved(folder, format_name, family="llama", with_head=False, **config):
    model = tiny(**{"vocab_size": VOCABULARY} | FAMILIES[family] | config).eval().requires_grad_(False)
    save(folder, model, format_name, with_head)
    return model


def quantized_names(found):
    return {name for name, each in found.items() if isinstance(each, tuple) and isinstance(each[0], QuantizedMatrix)}


@pytest.mark.parametrize("format_name", FOR_LINEAR_LAYERS)
def test_each_format_gives_exactly_its_values_for_dense_layers_experts_and_the_head(tmp_path, format_name):
    """The shared expert's 160 inputs end in a short block, and so do its outputs."""
    model = saved(tmp_path, format_name, "glm4-moe", True, moe_intermediate_size=160, vocab_size=208)
    names = quantized_names(assert_holds(tmp_path, model))
    layer = ["self_attn.q_proj.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    assert {"lm_head.weight", *(f"model.layers.1.{name}" for name in layer)} <= names


@pytest.mark.parametrize(
    ("family", "format_name"),
    [
        ("gpt-oss", "mxfp4"),
        ("qwen3-moe", "gptq-act-order"),
        ("gemma4", "compressed-int4"),
        ("ministral3", "fp8-mistral"),
        *(pytest.param(family, name, marks=pytest.mark.slow) for family in FAMILIES for name in ("awq", "fp8-block")),
    ],
)
def test_a_quantized_checkpoint_gives_the_logits_of_transformers(tmp_path, family, format_name):
    model = saved(tmp_path, format_name, family)
    matrices = {name for name, weight in model.named_parameters() if weight.ndim == 3}
    if family not in ("gpt-oss", "granite-moe") or format_name == "mxfp4":
        assert matrices <= quantized_names(read_all(tmp_path))
    assert_serves(tmp_path, model)


@pytest.mark.parametrize("format_name", [None, "gptq-act-order"])
def test_a_stored_matrix_that_transformers_cuts_in_three_is_cut_alike(tmp_path, format_name):
    config = AutoConfig.for_model("nomic_bert", vocab_size=VOCABULARY, **TINY)
    model = AutoModel.from_config(config).requires_grad_(False)
    save(tmp_path, model, format_name) if format_name else model.save_pretrained(tmp_path)
    assert any("Wqkv" in name for name in load_file(tmp_path / "model.safetensors"))
    found = assert_holds(tmp_path, model, AutoModel)
    assert ("layers.0.self_attn.v_proj.weight" in quantized_names(found)) == bool(format_name)


def test_gptq_of_gpt2s_transposed_layers_is_read(tmp_path):
    model = small_source("gpt2")
    save(tmp_path, model, "gptq-act-order")
    assert "transformer.h.0.mlp.c_fc.weight" in quantized_names(assert_holds(tmp_path, model))


@pytest.mark.parametrize(
    ("format_name", "kind", "has_order"),
    [
        ("gptq", (4, 32, False, None), False),
        ("gptq-act-order", (4, 32, True, None), True),
        ("gptq-int8", (8, 64, False, None), False),
        ("fp8-tensor", (8, 64, False, "fp8"), False),
    ],
)
def test_a_matrix_takes_the_quickest_form_that_holds_it(tmp_path, format_name, kind, has_order):
    saved(tmp_path, format_name)
    [matrix] = read_all(tmp_path)[f"{UP}.weight"]
    assert (matrix.kind, len(matrix.scales), matrix.order is not None) == (kind, 96, has_order)


def test_mxfp4_means_what_transformers_reads(tmp_path):
    saved(tmp_path, "mxfp4", "gpt-oss")
    name, stored = "model.layers.0.mlp.experts.gate_up_proj", load_file(tmp_path / "model.safetensors")
    expected = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"], dtype=torch.float32)
    assert torch.equal(joined(read_all(tmp_path)[name], 4).mT, expected)


def test_fp8_blocks_mean_what_transformers_reads(tmp_path):
    saved(tmp_path, "fp8-block", hidden_size=256, intermediate_size=384)
    stored = load_file(tmp_path / "model.safetensors")
    expected = Fp8Dequantize(None)._dequantize_one(stored[f"{UP}.weight"], stored[f"{UP}.weight_scale_inv"])
    assert torch.equal(joined(read_all(tmp_path)[f"{UP}.weight"])[0], expected)


def test_scales_for_the_cache_and_autogptqs_empty_biases_are_harmless_but_another_bias_is_not(tmp_path):
    model = saved(tmp_path, "gptq", "qwen3")
    rewrite(tmp_path, extra={"model.layers.0.self_attn.k_scale": torch.ones(1), f"{UP}.bias": torch.zeros(96)})
    assert_holds(tmp_path, model)
    rewrite(tmp_path, extra={f"{UP}.bias": torch.ones(96)})
    with pytest.raises(ModelError, match=f"would ignore: {UP}.bias"):
        read_all(tmp_path)


@pytest.mark.parametrize(
    ("format_name", "field", "tensor", "cause"),
    [
        ("fp8-block", "weight_scale_inv", None, "float8_e4m3fn, but has no scales"),
        ("fp8-block", "weight_scale_inv", torch.ones(7, 1), "7 scales for 96 weights"),
        ("fp8-block", "weight", torch.full((96, 64), torch.nan).to(torch.float8_e4m3fn), "not finite"),
        ("fp8-block", "weight", torch.ones(96, 64).to(torch.float8_e5m2), "layout that Reins cannot read"),
        ("fp8-block", "weight_scale_2", torch.ones(1), "would ignore"),
        ("gptq", "qzeros", None, "layout that Reins cannot read"),
        ("gptq", "g_idx", torch.zeros(64, dtype=torch.int32), "does not put 32 inputs in each group"),
        ("awq", "qweight", torch.zeros(32, 12, dtype=torch.int32), r"has the shape \[96, 32\]"),
        ("awq", "scales", torch.ones(2, 48), "do not fit"),
    ],
)
def test_a_quantized_weight_that_would_be_misread_is_named(tmp_path, format_name, field, tensor, cause):
    saved(tmp_path, format_name)
    own = f"{UP}.{field}"
    rewrite(tmp_path, lambda name: None if name == own else name, {} if tensor is None else {own: tensor})
    with pytest.raises(ModelError, match=cause):
        read_all(tmp_path)


def compressed(weights, **settings):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}} | settings


@pytest.mark.parametrize(
    ("format_name", "settings", "cause"),
    [
        ("gptq", {"bits": 3}, "the bits 3"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "the bits 2"),
        ("gptq", {"checkpoint_format": "marlin"}, "the checkpoint_format 'marlin'"),
        ("gptq", {"group_size": 24}, "groups of 24"),
        ("gptq", {"quant_method": "bitsandbytes"}, "the quant_method 'bitsandbytes'"),
        ("gptq", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ("awq", {"version": "GEMV"}, "the version 'GEMV'"),
        ("fp8-block", {"expert_dtype": "fp4"}, "the expert_dtype 'fp4'"),
        ("compressed-int4", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("compressed-int4", {"format": "marlin-24"}, "marlin-24"),
        ("compressed-int4", {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ("compressed-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed-int4", compressed({"num_bits": 2}), "the num_bits 2"),
        ("compressed-int4", compressed({"strategy": "tensor_group"}, format="mixed-precision"), "tensor_group"),
    ],
)
def test_another_format_is_refused_by_name_without_the_weights(tmp_path, format_name, settings, cause):
    quantization = FORMATS[format_name].describe(128) | settings
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": quantization}))
    with pytest.raises(ModelError, match=f"{cause}.*which Reins cannot read"):
        Checkpoint(tmp_path, EngineOptions(str(tmp_path)))


@pytest.mark.parametrize(
    ("family", "format_name"), [("qwen3-moe", "awq"), ("llama", "fp8-block"), ("gpt-oss", "mxfp4")]
)
def test_the_size_is_known_to_within_a_tenth_before_the_download(tmp_path, family, format_name):
    saved(tmp_path, format_name, family)
    size = sum(each.nbytes for each in load_file(tmp_path / "model.safetensors").values())
    (tmp_path / "model.safetensors").unlink()
    assert count_bytes(tmp_path) == pytest.approx(size, rel=0.1)


@pytest.mark.parametrize("name", ["mlp", "model.layers.*.mlp", "re:.*mlp.*"])
def test_the_size_counts_the_layers_that_are_left_unquantized(tmp_path, name):
    saved(tmp_path, "fp8-block")
    before = count_bytes(tmp_path)
    configure(tmp_path, quantization_config=FORMATS["fp8-block"].describe(128) | {"modules_to_not_convert": [name]})
    assert count_bytes(tmp_path) - before == 2 * 3 * 64 * 96 * (4 - 1)


def count_bytes(folder):
    source = Checkpoint(folder, EngineOptions(str(folder)))
    return source.count_bytes(build_skeleton(source.config, torch.float32), torch.float32)
