"""`--quantize`, and the check at start-up that every quantized model has to pass."""

import gc
import re
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.models import FAMILIES, SMOL
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.kernels.quantized import quantize
from inference.layers import reading
from inference.local.loading import load_engine
from inference.runners.cpu.runner import CpuRunner
from tests.inference.kernels.invariance import assert_batching_changes_no_bit
from tests.inference.rigs import (
    SIZES,
    VOCABULARY,
    engine_of,
    logits_of,
    small_source,
    spread_between,
    word_tokenizer,
)

PROMPT = list(range(3, 53))


def saved(folder, source):
    source.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def load(model, method="int8", **options):
    options = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 128} | options
    return load_engine(EngineOptions(str(model), quantize=method, **options))


def refusal(folder, **options):
    with pytest.raises(ModelError) as caught:
        load(folder, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("method", "config"),
    [
        ("int8", {"model_type": "mistral", "sliding_window": 20}),
        ("int4", {"attention_bias": True}),
        ("int4", {"model_type": "qwen3", "tie_word_embeddings": True}),
        ("int8", FAMILIES["gemma3"]),
        ("int4", FAMILIES["qwen3-moe"]),
        ("int8", FAMILIES["gpt-oss"]),
    ],
)
def test_a_checkpoint_gives_the_logits_that_transformers_does_with_its_quantized_weights(tmp_path, method, config):
    source = small_source(initializer_range=0.1, **config)
    engine, _ = load(saved(tmp_path, source), method)
    for name, weight in source.named_parameters():
        if weight.dim() > 1 and not re.search(r"\.(gate|router)\.|bias", name):
            is_transposed = source.config.model_type == "gpt_oss" and weight.dim() == 3
            matrix, bits = (
                weight.mT if is_transposed else weight,
                8 if weight is source.lm_head.weight else int(method[-1]),
            )
            matrix.copy_(quantize(matrix.flatten(0, -2), bits).dequantize().view(matrix.shape))
    source.set_attn_implementation("eager")
    assert spread_between(logits_of(engine.model, PROMPT), source(torch.tensor([PROMPT])).logits[0, -1:]) < 0.06
    model = engine.model.model
    is_held_once = model.body.embed_tokens.table is model._head.lm_head.runs[0]
    assert is_held_once == source.config.tie_word_embeddings


def test_shards_and_pytorch_files_give_the_same_model(tmp_path):
    source = small_source()
    expected = logits_of(load(saved(tmp_path, source))[0].model, PROMPT)
    (tmp_path / "model.safetensors").unlink()
    torch.save(source.state_dict(), tmp_path / "pytorch_model.bin")
    assert torch.equal(logits_of(load(tmp_path)[0].model, PROMPT), expected)
    source.save_pretrained(tmp_path, max_shard_size="100KB")
    assert torch.equal(logits_of(load(tmp_path)[0].model, PROMPT), expected)


def test_each_quantization_has_its_own_name_and_fingerprint(tmp_path):
    saved(tmp_path, small_source())
    found = [load(tmp_path, method, fused=bool(method))[1] for method in (None, "int8", "int4")]
    assert [each.quantization for each in found] == [None, "int8", "int4"]
    assert len({each.fingerprint for each in found}) == 3


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str)
def test_no_bit_of_a_result_depends_on_chunking_batching_or_threads(dtype):
    model = engine_of(small_source(dtype=dtype), quantize="int4", kv_cache_tokens=64).model
    model.allocate(SIZES)
    assert_batching_changes_no_bit(model)


def test_loading_holds_few_matrices_unpacked_and_keeps_none(tmp_path, monkeypatch):
    def watched(*arguments, join=reading.join_rows):
        matrix = join(*arguments)
        made.append(weakref.ref(matrix.codes))
        alive.append(sum(each() is not None for each in made))
        return matrix

    made, alive = [], []
    monkeypatch.setattr(reading, "join_rows", watched)
    engine, _ = load(saved(tmp_path, small_source(num_hidden_layers=6)))
    assert len(made) == 2 + 6 * 7 and max(alive) <= 3
    gc.collect()
    assert engine.model and not any(each() is not None for each in made)


def test_kernels_that_are_wrong_stop_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuRunner, "run", lambda *arguments, run=CpuRunner.run: run(*arguments).roll(1, 1))
    assert "the kernels fail their check" in refusal(saved(tmp_path, small_source()))


def test_a_model_that_cannot_be_quantized_is_refused_before_its_weights_are_needed(tmp_path):
    small_source(intermediate_size=100).config.save_pretrained(tmp_path)
    assert "down_proj.weight is 100 wide" in refusal(tmp_path)
    assert "fp8 needs a GPU" in refusal(tmp_path, method="fp8")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model.norm.weight": None}, "lack weights"),
        ({"model.extra": torch.ones(2)}, "would ignore: model.extra"),
        ({"lm_head.weight": torch.full((VOCABULARY, 64), torch.nan)}, "not finite"),
        ({"lm_head.weight": torch.full((VOCABULARY, 64), 1e9)}, "too large to quantize"),
    ],
)
def test_weights_that_are_wrong_are_named(tmp_path, change, cause):
    path = saved(tmp_path, small_source()) / "model.safetensors"
    save_file({name: each.clone() for name, each in (load_file(path) | change).items() if each is not None}, path)
    assert cause in refusal(tmp_path)


@pytest.mark.slow
def test_a_real_model_in_int8_stays_close_to_its_checkpoint(tokenizer):
    prompt = tokenizer.encode("Water boils at a lower temperature on a mountain, because the air").ids
    exact, found = (logits_of(load(SMOL, method)[0].model, prompt).log_softmax(1) for method in (None, "int8"))
    assert (exact.exp() * (exact - found)).sum() < 0.01
