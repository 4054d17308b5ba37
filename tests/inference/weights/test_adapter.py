"""An adapter's files are read as peft means them, or are refused with the cause."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.models import FAMILIES
from inference.interface.errors import ModelError
from inference.models import adapter_files
from inference.models.adapter_files import CONFIG, WEIGHTS
from inference.weights.adapter import read_adapter
from tests.inference.peft_adapters import save_adapter
from tests.inference.rigs import engine_of, small_source

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def source():
    return small_source()


@pytest.fixture(scope="module")
def read(source):
    shapes = engine_of(source, fused=False, kv_cache_tokens=64).model.adapters.shapes
    return lambda folder, dtype=torch.float32: read_adapter(folder, shapes, dtype)


@pytest.fixture(scope="module")
def saved(tmp_path_factory, source):
    return save_adapter(tmp_path_factory.mktemp("adapter"), source)


@pytest.fixture
def folder(tmp_path, saved):
    return shutil.copytree(saved, tmp_path / "adapter")


def configure(folder, **values):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | values))


def rewrite(folder, change):
    save_file(change({name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}), folder / WEIGHTS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "it uses DoRA"),
        ({"lora_bias": True}, "biases of its own"),
        ({"modules_to_save": ["lm_head"]}, "whole copies of some layers"),
        ({"trainable_token_indices": [1]}, "new embeddings"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"bias": "all"}, "the base model's biases"),
        ({"init_lora_weights": "pissa"}, "is pissa, which changes the base model's weights"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.* Reins adapts only the decoder's linear layers"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.* Reins adapts only the decoder's linear layers"),
        ({"r": 513}, "is 513, and must be from 1 to 512"),
    ],
)
def test_a_feature_that_reins_lacks_is_named(tmp_path, source, read, config, cause):
    with pytest.raises(ModelError, match=cause):
        read(save_adapter(tmp_path, source, **config))


@pytest.mark.parametrize(
    ("base", "config", "cause"),
    [
        ({"hidden_size": 96}, {}, "has 96 inputs and 64 outputs, and the model's has 64 and 64. It was trained on"),
        ({"num_hidden_layers": 3}, {}, r"layers\.2\..*, which is none of the model's 14 linear layers"),
        ({"num_hidden_layers": 1}, {}, "weights for 1 layers, and the model has 2"),
        (FAMILIES["phi3"], {"target_modules": ["qkv_proj"]}, "qkv_proj, which is none of"),
        (FAMILIES["qwen3-moe"], {"target_modules": "all-linear"}, "a mixture's experts"),
    ],
)
def test_an_adapter_of_another_base_is_refused(tmp_path, read, base, config, cause):
    with pytest.raises(ModelError, match=cause):
        read(save_adapter(tmp_path, small_source(**base), **config))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"peft_type": "IA3"}, "its peft_type is IA3"),
        ({"task_type": "SEQ_CLS"}, "its task_type is SEQ_CLS"),
        ({"use_something_new": True}, r"a variant of LoRA \(`use_something_new`\)"),
        ({"r": 4}, r"the rank 4, but the weights are \[8, 64\]"),
        ({"lora_alpha": "16"}, "is '16', and not a number"),
        ({"rank_pattern": {"(": 8}}, "its `rank_pattern` cannot be read"),
        ({"alpha_pattern": [1]}, "its `alpha_pattern` cannot be read"),
    ],
)
def test_a_wrong_config_is_refused(folder, read, values, cause):
    configure(folder, **values)
    with pytest.raises(ModelError, match=cause):
        read(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda found: {}, "has no weights"),
        (lambda found: {name: each for name, each in found.items() if "lora_B" in name}, "only one of lora_A and"),
        (lambda found: found | {f"{QUERIES}.lora_A.weight": torch.full((8, 64), torch.nan)}, "are not numbers"),
        (lambda found: found | {f"{QUERIES}.lora_A.weight": torch.full((8, 64), 1e6)}, "overflow in float16"),
        (lambda found: found | {f"{QUERIES}.lora_A.weight": torch.zeros(8, 64).int()}, "stored as int32"),
    ],
)
def test_wrong_weights_are_refused(folder, read, change, cause):
    rewrite(folder, change)
    with pytest.raises(ModelError, match=cause):
        read(folder, torch.float16)


def test_a_file_that_is_cut_short_is_refused(folder, read):
    os.truncate(folder / WEIGHTS, 5000)
    with pytest.raises(ModelError, match="damaged or incomplete"):
        read(folder)


def test_an_adapter_for_some_layers_and_a_config_with_a_byte_order_mark_are_read(tmp_path, source, read):
    save_adapter(tmp_path, source, layers_to_transform=0)
    (tmp_path / CONFIG).write_text((tmp_path / CONFIG).read_text(), "utf-8-sig", newline="\r\n")
    assert sorted(read(tmp_path)) == [f"model.layers.0.self_attn.{name}_proj" for name in "koqv"]


def test_an_adapter_of_a_multimodal_wrapper_is_read_unless_it_has_trained_the_vision_tower(folder, saved, read):
    tower = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
    rewrite(
        folder, lambda found: {k.replace("model.layers", "model.language_model.layers"): v for k, v in found.items()}
    )
    rewrite(folder, lambda found: found | {f"{tower}.lora_{half}.weight": torch.zeros(8, 8) for half in "AB"})
    assert read(folder).keys() == read(saved).keys()
    rewrite(folder, lambda found: found | {f"{tower}.lora_B.weight": torch.ones(8, 8)})
    with pytest.raises(ModelError, match=r"vision_tower.* does not adapt .* a vision tower"):
        read(folder)


def test_a_copy_outlasts_its_folder_and_other_files_never_take_its_place(tmp_path, folder):
    copy = adapter_files.keep(str(folder), tmp_path / "copies")
    assert adapter_files.keep(str(folder), tmp_path / "copies") == copy
    configure(folder, lora_alpha=1)
    assert adapter_files.keep(str(folder), tmp_path / "copies", copy.name) == copy
    with pytest.raises(ModelError, match="no longer those that were loaded"):
        adapter_files.keep(str(folder), tmp_path / "another machine", copy.name)
    newer = adapter_files.keep(str(folder), tmp_path / "copies")

    for path in (copy, *copy.iterdir()):
        os.utime(path, (0, 0))
    adapter_files.discard_others(tmp_path / "copies", [copy.name])
    assert {*(tmp_path / "copies").iterdir()} == {copy, newer}
    adapter_files.discard_others(tmp_path / "copies", [])
    assert [*(tmp_path / "copies").iterdir()] == [newer]


def test_a_pickle_and_a_wrong_path_are_refused(tmp_path, folder):
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    for path, cause in (
        (folder, "A pickle is never read"),
        (folder / CONFIG, "it is a file"),
        (tmp_path, "it has no adapter_config.json"),
        (tmp_path / "missing", "no such folder"),
    ):
        with pytest.raises(ModelError, match=cause):
            adapter_files.keep(str(path), tmp_path / "copies")
