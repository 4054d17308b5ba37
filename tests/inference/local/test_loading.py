import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.models import FAMILIES, ROPE_SWITCH, save_tiny
from inference.interface.backend import EngineRequest
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.loading import load_engine, load_local, read_ahead
from inference.models import checkpoint
from inference.models.checkpoint import fingerprint
from inference.text import grammar
from tests.inference.rigs import finish


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def refusal(model, **options):
    with pytest.raises(ModelError) as caught:
        load_engine(EngineOptions(str(model), **options))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_defaults_and_end_tokens_come_from_the_generation_config(folder):
    config = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [2, 77]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    engine, _ = load_engine(EngineOptions(str(folder), kv_cache_tokens=64, device="cpu"))
    assert engine.card.defaults == {"temperature": 0.6, "top_p": 0.9}
    [output] = finish(engine, EngineRequest("a", [[5]], SamplingParams(logit_bias={77: 100.0}))).values()
    assert (output.tokens, output.texts, output.finish_reason) == ([77], [""], "stop")


def test_the_tokenizers_end_token_ends_a_turn_whatever_the_generation_config_says(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    engine, _ = load_engine(EngineOptions(str(folder), kv_cache_tokens=64))
    assert engine.card.end_tokens == [0, transformers.AutoTokenizer.from_pretrained(folder).eos_token_id] == [0, 2]


def test_the_context_is_cut_to_what_the_cache_holds_and_output_to_the_context(folder):
    engine, _ = load_engine(EngineOptions(str(folder), kv_cache_tokens=32))
    [output] = finish(engine, EngineRequest("a", [[5] * 30], SamplingParams(1000, ignore_eos=True))).values()
    assert (engine.card.max_length, output.token_count, output.finish_reason) == (32, 2, "length")


def test_the_fingerprint_follows_the_weights_and_not_the_folder(folder, tiny_model, tmp_path):
    other = save_tiny(tmp_path / "other", seed=1, max_position_embeddings=2**17)
    assert fingerprint(folder) == fingerprint(Path(tiny_model)) != fingerprint(Path(other))


@pytest.mark.parametrize(("missing", "cause"), [("config.json", "no config.json"), ("model.safetensors", "no weights")])
def test_a_missing_file_is_named(folder, missing, cause):
    (folder / missing).unlink()
    assert cause in refusal(folder)


def test_a_model_without_a_tokenizer_is_refused(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in refusal(folder)


def test_damaged_weights_are_refused(folder):
    (folder / "model.safetensors").write_bytes(b"not weights")
    assert refusal(folder).startswith(f"Cannot load {folder}")


def test_a_models_own_code_is_not_run_unasked(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    assert "REINS_TRUST_REMOTE_CODE" in refusal(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [("mamba", {}, "MambaForCausalLM is not supported"), ("bloom", {}, "BloomForCausalLM is not supported")],
)
def test_an_architecture_that_needs_more_than_attention_is_refused_by_name(tmp_path, model_type, config, cause):
    message = refusal(save_tiny(tmp_path, model_type, **config))
    assert cause in message and "--upstream" in message


@pytest.mark.parametrize("model_type", ["llama4", "olmo_hybrid", "granitemoehybrid"])
def test_a_family_that_the_engine_lacks_is_refused_from_its_configuration(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert "--upstream" in refusal(tmp_path)


def test_a_longrope_model_has_its_whole_context(tmp_path):
    engine, _ = load_engine(EngineOptions(save_tiny(tmp_path, **FAMILIES["phi3"]), fused=False))
    assert engine.card.max_length == 512 > ROPE_SWITCH


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"revision": "main"}, "--revision has no meaning for a folder"),
        ({"device": "tpu"}, "--device must be"),
        ({"device": f"cuda:{torch.cuda.device_count()}"}, "CUDA devices"),
        ({"max_model_len": 10**6}, "--max-model-len"),
        ({"max_model_len": 100, "kv_cache_tokens": 32}, "KV cache holds 32"),
        ({"kv_cache_tokens": 10**13}, "--kv-cache-tokens"),
    ],
)
def test_an_impossible_option_is_named(tiny_model, options, cause):
    assert cause in refusal(tiny_model, **options)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_tokenizer_that_was_read_ahead_is_used_unless_its_files_have_changed(folder, monkeypatch, is_changed):
    monkeypatch.setattr(checkpoint, "_kept_tokenizers", kept := {})
    monkeypatch.setattr(grammar, "_kept_indexes", indexes := {})
    read_ahead(options := EngineOptions(str(folder)))
    [wrapper] = kept.values()
    if is_changed:
        (folder / "chat_template.jinja").write_text("changed {{ messages[0].content }}")
    engine = load_local(options).engine
    assert (engine.tokenizer is wrapper.backend_tokenizer, not indexes) == (not is_changed, not is_changed)
    assert engine.card.chat_template.startswith("changed") == is_changed
