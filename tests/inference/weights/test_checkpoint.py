"""A checkpoint gives the weights that transformers would read, however they are named and stored."""

import base64
import json
import os
import re
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks.models import FAMILIES, TINY
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.layers.skeleton import build_skeleton
from inference.local.loading import describe_local, load_engine
from inference.models.checkpoint import read_tokenizer
from inference.weights import files
from inference.weights.checkpoint import Checkpoint
from tests.inference.rigs import VOCABULARY, logits_of, small_source, word_tokenizer
from tests.inference.weights.folders import PROMPT, assert_holds, assert_serves, configure, read_all, rewrite

CPU = torch.device("cpu")
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma3": {"text_config": FAMILIES["gemma3"] | {"tie_word_embeddings": True}, "mm_tokens_per_image": 4},
    "gemma4": {"text_config": FAMILIES["gemma4"] | {"vocab_size_per_layer_input": VOCABULARY}},
    "mistral3": {"text_config": FAMILIES["mistral"], "tie_word_embeddings": False},
    "idefics3": {"text_config": FAMILIES["llama"]},
    "paligemma": {"text_config": FAMILIES["gemma2"]},
}


def save_wrapper(folder, model_type):
    settings = json.loads(json.dumps(WRAPPERS[model_type]))
    settings["text_config"] = TINY | {"vocab_size": VOCABULARY} | settings["text_config"]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vision_config=dict(VISION), **settings)
    model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_read_from_its_shards(tmp_path, family):
    model = small_source(**FAMILIES[family])
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_holds(tmp_path, model)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorch_files_with_no_prefix_and_a_tied_head_are_read(tmp_path, is_zip):
    model = small_source("gpt2")
    model.config.save_pretrained(tmp_path)
    state = {name.removeprefix("transformer."): tensor for name, tensor in model.state_dict().items()}
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert "lm_head.weight" not in read_all(tmp_path)
    assert_serves(tmp_path, model)


def test_a_tied_weight_may_be_stored_under_either_name(tmp_path):
    model = small_source(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda name: name.replace("model.embed_tokens", "lm_head"))
    assert_holds(tmp_path, model)


def test_tensors_and_stacks_of_experts_that_span_many_chunks_are_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 3000)
    model = small_source(**FAMILIES["qwen3-moe"], tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    model.lm_head.weight[-1, -1] += 1
    model.save_pretrained(tmp_path)
    with torch.inference_mode():
        assert_holds(tmp_path, model)


@pytest.mark.parametrize(
    ("lost", "cause"), [(r"experts\.3\.", r"has the shape \[3, "), (r"experts\.3\.up", "are not all there")]
)
def test_a_missing_expert_is_refused(tmp_path, lost, cause):
    small_source(**FAMILIES["qwen3-moe"]).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda name: None if re.search(lost, name) else name)
    with pytest.raises(ModelError, match=cause):
        read_all(tmp_path)


def test_weights_that_the_model_declares_it_ignores_are_allowed(tmp_path):
    model = small_source(**FAMILIES["gemma4"])
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, extra={"model.layers.3.self_attn.k_proj.weight": torch.ones(64, 64)})  # the layer shares its keys
    assert_holds(tmp_path, model)


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "mistral3", "idefics3"])
def test_a_multimodal_model_serves_its_text_and_its_vision_is_never_read(tmp_path, monkeypatch, model_type):
    model, names, stack = save_wrapper(tmp_path, model_type), [], files.Reader.stack
    monkeypatch.setattr(files.Reader, "stack", lambda *given: names.append(given[1][0].name) or stack(*given))
    assert_serves(tmp_path, model)
    assert all(re.search("language_model|text_model|lm_head", name) for name in names)
    assert any("vision" in name for name in load_file(tmp_path / "model.safetensors"))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model.", "model.language_model.model."])
def test_a_wrapper_lends_its_dtype_and_end_tokens_and_keeps_a_head_that_it_ties_only_by_default(tmp_path, prefix):
    model = save_wrapper(tmp_path, "mistral3")
    rewrite(tmp_path, lambda name: re.sub(r"^(model\.)?language_model\.(?!lm_head)(model\.)*", prefix, name))
    (tmp_path / "generation_config.json").unlink()
    configure(tmp_path, tie_word_embeddings=True, dtype="bfloat16", eos_token_id=[1, 106])
    assert assert_serves(tmp_path, model).card.end_tokens == [1, 106]
    assert Checkpoint(tmp_path, EngineOptions(str(tmp_path))).config.dtype == torch.bfloat16


def test_a_wrappers_text_model_may_hold_nothing_that_would_be_ignored(tmp_path):
    save_wrapper(tmp_path, "mistral3")
    rewrite(tmp_path, extra={"language_model.model.layers.0.mlp.up_proj.bias": torch.ones(96)})
    with pytest.raises(ModelError, match=r"would ignore: model\.layers\.0\.mlp\.up_proj\.bias"):
        read_all(tmp_path)


def test_a_wrapper_whose_prompt_sees_ahead_is_refused(tmp_path):
    model = save_wrapper(tmp_path, "paligemma")
    with pytest.raises(ModelError, match="not causal"):
        assert_serves(tmp_path, model)


def test_mistrals_own_file_is_ignored_beside_the_shards_and_refused_alone(tmp_path):
    model = small_source("mistral")
    model.save_pretrained(tmp_path)
    save_file({"layers.0.attention.wq.weight": torch.ones(4, 4)}, tmp_path / "consolidated.safetensors")
    assert_holds(tmp_path, model)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"consolidated\.safetensors, but no model\.safetensors"):
        read_all(tmp_path)


def test_a_tekken_file_alone_starts_each_text_with_its_token(tmp_path):
    vocabulary = [{"token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    special = [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])]
    tekken = {"config": {"pattern": "."}, "vocab": vocabulary, "special_tokens": special}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (tmp_path / "config.json").write_text('{"model_type": "mistral3"}')
    wrapper = read_tokenizer(tmp_path, EngineOptions(str(tmp_path)))
    assert (wrapper.backend_tokenizer.encode("a").ids, wrapper.eos_token_id) == ([1, 3 + ord("a")], 2)


def test_mistral_small_gets_tekkens_splits_and_the_template_of_its_processor(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(131072)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Whitespace()])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "mistral3", "transformers_version": "4.50.0"}')
    (tmp_path / "chat_template.json").write_text('{"chat_template": "[INST]"}')
    wrapper = read_tokenizer(tmp_path, EngineOptions(str(tmp_path)))
    assert (wrapper.backend_tokenizer.encode("123").ids, wrapper.chat_template) == ([1, 2, 3], "[INST]")


def test_a_shard_that_is_missing_or_cut_short_is_named(tmp_path):
    small_source().save_pretrained(tmp_path, max_shard_size="100KB")
    shard = max(tmp_path.glob("*.safetensors"))
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(ModelError, match=f"{shard.name} is damaged"):
        read_all(tmp_path)
    shard.unlink()
    with pytest.raises(ModelError, match=f"lacks {shard.name}"):
        read_all(tmp_path)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_copying_over_a_file_changes_no_loaded_model_and_stops_one_that_is_loading(tmp_path, file):
    for seed in (0, 1):
        model = small_source(seed=seed)
        model.config.save_pretrained(tmp_path / str(seed))
        (torch.save if file.endswith(".bin") else save_file)(model.state_dict(), tmp_path / str(seed) / file)
    folder = tmp_path / "0"
    word_tokenizer().save_pretrained(folder)
    options = EngineOptions(str(folder), device="cpu", kv_cache_tokens=64, fused=False)
    (engine, identity), source = load_engine(options), Checkpoint(folder, options)
    before, tensors = logits_of(engine.model, PROMPT), source.tensors(build_skeleton(source.config, torch.float32))
    other = Checkpoint(tmp_path / "1", EngineOptions(str(tmp_path / "1")))
    other.tensors(build_skeleton(other.config, torch.float32))["model.norm.weight"].read(CPU)
    assert not [each for each in psutil.Process().memory_maps() if each.path.startswith(str(tmp_path))]

    shutil.copyfile(tmp_path / "1" / file, folder / file)
    assert torch.equal(logits_of(engine.model, PROMPT), before)
    with pytest.raises(ModelError, match=f"{file} changed while it was being read"):
        tensors["model.norm.weight"].read(CPU)
    assert source.identify() == identity != Checkpoint(folder, options).identify()


def test_a_config_that_changes_before_the_weights_are_read_is_an_error(tmp_path):
    small_source().save_pretrained(tmp_path)
    source = Checkpoint(tmp_path, EngineOptions(str(tmp_path)))
    configure(tmp_path, rms_norm_eps=0.5)
    with pytest.raises(ModelError, match=r"config\.json changed"):
        source.identify()


@pytest.mark.parametrize(
    ("model_type", "task", "cause"),
    [
        ("whisper", None, "speech is not supported"),
        ("whisper", "embed", "speech is not supported"),
        ("wav2vec2", None, "speech is not supported"),
        ("bart", None, "has an encoder and a decoder"),
        ("t5", None, "has an encoder and a decoder"),
        ("vit", None, "does not load it as a model of text"),
    ],
)
def test_another_kind_of_model_is_refused_as_what_it_is_without_its_weights(tmp_path, model_type, task, cause):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=cause):
        describe_local(EngineOptions(str(tmp_path), task=task))


def test_a_model_that_was_saved_without_its_head_is_refused_as_what_it_is(tmp_path):
    small_source().model.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="saved as LlamaModel, which does not generate text"):
        read_all(tmp_path)
