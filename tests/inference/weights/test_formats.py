"""A checkpoint is read whole and right, or it is refused with the cause."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import PreTrainedTokenizerFast

from benchmarks.models import GPT2, SMOL, tiny
from inference.interface.backend import EngineRequest
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.loading import load_engine
from inference.models.hardware import choose_dtype
from tests.inference.rigs import finish

UP = "model.layers.0.mlp.up_proj"


class Checkpoint:
    """A tiny model's folder, with ways to spoil it."""

    def __init__(self, folder, model_type="llama", **config):
        self.folder = folder
        tiny(model_type, vocab_size=50, **config).save_pretrained(folder)
        words = Tokenizer(WordLevel({f"w{number}": number for number in range(50)}, "w7"))
        words.pre_tokenizer = Whitespace()
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        self.tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}

    def store(self, tensors):
        save_file(self.tensors | tensors, self.folder / "model.safetensors", {"format": "pt"})

    def configure(self, file="config.json", **values):
        path = self.folder / file
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))

    def load(self, **options):
        return load_engine(EngineOptions(str(self.folder), device="cpu", kv_cache_tokens=64, fused=False, **options))[0]

    def answer(self):
        request = EngineRequest("a", [[5, 6]], SamplingParams(6, temperature=0, ignore_eos=True))
        return finish(self.load(), request)["a", 0].tokens

    def refusal(self, **options):
        with pytest.raises(ModelError) as caught:
            self.load(**options)
        return str(caught.value)


@pytest.fixture
def model(tmp_path):
    return Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("file", "values", "cause"),
    [
        ("config.json", {"quantization_config": {"quant_method": "modelopt"}}, "quant_method 'modelopt'"),
        ("config.json", {"quantization_config": {"quant_method": "awq", "bits": 3}}, "has the bits 3"),
        ("config.json", {"quantization_config": {"bits": 4, "group_size": 64}}, "no quant_method"),
        ("config.json", {"quantization": {"bits": 4, "group_size": 64}}, "`quantization` in config.json"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "see hf_quant_config.json"),
        ("quantize_config.json", {"bits": 4}, "see quantize_config.json"),
        ("model.safetensors.index.json", {"weight_map": {f"{UP}.weight_scale": "a"}}, f"{UP}.weight_scale"),
        ("adapter_config.json", {"peft_type": "LORA"}, "LoRA adapter's adapter_config.json"),
        ("config.json", {"auto_map": {"AutoModelForCausalLM": "own.ScaledLlama"}}, "REINS_TRUST_REMOTE_CODE"),
        ("generation_config.json", {"repetition_penalty": 0}, "repetition_penalty 0"),
        ("generation_config.json", {"do_sample": True, "temperature": float("nan")}, "temperature nan"),
        ("generation_config.json", {"do_sample": True, "top_p": "0.9"}, "top_p '0.9'"),
    ],
)
def test_what_the_small_files_show_is_refused_without_the_weights(model, file, values, cause):
    (model.folder / "model.safetensors").unlink()
    model.configure(file, **values)
    assert cause in model.refusal()


def test_a_generation_config_that_is_not_json_is_refused(model):
    (model.folder / "generation_config.json").write_text("{")
    assert "generation_config.json" in model.refusal()


def test_generation_settings_that_are_not_applied_are_named(model, caplog):
    model.configure("generation_config.json", no_repeat_ngram_size=3, num_beams=1, eos_token_id=[2, 50256])
    assert model.load().card.end_tokens == [2]
    assert "sets no_repeat_ngram_size, which Reins does not apply" in caplog.text


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int8", "uint8"])
@pytest.mark.parametrize("as_pickle", [False, True])
def test_quantized_tensors_with_no_config_are_refused(model, dtype, as_pickle):
    quantized = {f"{UP}.weight": model.tensors[f"{UP}.weight"].to(getattr(torch, dtype))}
    model.store(quantized)
    if as_pickle:
        (model.folder / "model.safetensors").unlink()
        torch.save(model.tensors | quantized, model.folder / "pytorch_model.bin")
    assert f"{UP}.weight, which is stored as {dtype}" in model.refusal()


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{UP}.weight_scale", torch.ones(1), f"would ignore: {UP}.weight_scale. Use an unquantized"),
        (f"{UP}.bias", torch.ones(96), f"would ignore: {UP}.bias"),
        ("model.layers.2.mlp.up_proj.weight", torch.ones(96, 64), "would ignore: model.layers.2"),
        (f"{UP}.lora_A.weight", torch.ones(4, 64), "LoRA adapter"),
        (f"{UP}.weight", torch.ones(96, 32), "has the shape [96, 32], but LlamaForCausalLM needs [96, 64]"),
        (f"{UP}.weight", torch.ones(96, 64).fill_diagonal_(torch.nan), "not finite"),
        (f"{UP}.weight", torch.ones(96, 64).fill_diagonal_(-torch.inf), "not finite"),
    ],
)
def test_a_tensor_that_would_be_dropped_or_misread_is_named(model, name, tensor, cause):
    model.store({name: tensor})
    assert cause in model.refusal()


def test_weights_or_logits_that_overflow_the_dtype_are_refused(model):
    model.store({f"{UP}.weight": model.tensors[f"{UP}.weight"].clone().fill_diagonal_(1e5)})
    assert f"{UP}.weight overflows float16" in model.refusal(dtype="float16")
    model.store({"lm_head.weight": model.tensors["lm_head.weight"].sign() * 6e4})
    assert "logits overflow in float16" in model.refusal(dtype="float16")
    assert len(model.answer()) == 6


def test_an_adapter_is_refused_under_any_name_and_alone(model):
    save_file({f"base_model.model.{UP}.lora_A.weight": torch.ones(4, 64)}, model.folder / "tuned.safetensors")
    assert "tuned.safetensors holds a LoRA adapter" in model.refusal()
    (model.folder / "config.json").rename(model.folder / "adapter_config.json")
    assert "it is a LoRA adapter" in model.refusal()


def test_attention_that_the_config_makes_bidirectional_is_refused(model):
    model.configure(is_causal=False)
    assert "not causal" in model.refusal()


def test_harmless_extras_change_nothing(tmp_path):
    model = Checkpoint(tmp_path, tie_word_embeddings=True)
    expected = model.answer()
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "vision_tower.blocks.0.weight", "mtp.fc.weight"]
    extras = {name: torch.ones(4) for name in [*names, "model.layers.2.eh_proj.weight"]}
    model.store(extras | {"lm_head.weight": model.tensors["model.embed_tokens.weight"].clone()})
    model.configure(num_nextn_predict_layers=1, auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})
    assert model.answer() == expected


def test_gpt2s_masks_and_a_context_shorter_than_the_check_are_accepted(tmp_path):
    model = Checkpoint(tmp_path, "gpt2", max_position_embeddings=16)
    expected = model.answer()
    masks = {"bias": torch.ones(1, 1, 16, 16, dtype=torch.uint8), "masked_bias": torch.tensor(-1e4)}
    model.store({f"transformer.h.0.attn.{name}": mask for name, mask in masks.items()})
    assert model.answer() == expected


def test_a_head_that_differs_from_the_embeddings_is_used_although_the_config_ties_them(model):
    expected = model.answer()
    model.configure(tie_word_embeddings=True)
    assert model.answer() == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, GPT2, "openai-community/gpt2"])
def test_real_checkpoints_load(name):
    _, weights = load_engine(EngineOptions(name, device="cpu", kv_cache_tokens=64, fused=False))
    assert (len(weights.commit), weights.quantization) == (40, None)


@pytest.mark.parametrize(
    ("model_type", "saved", "capability", "chosen"),
    [
        ("llama", "bfloat16", 7, "float16"),
        ("llama", "float16", 8, "float16"),
        ("gemma3_text", "bfloat16", 7, "float32"),
        ("glm4", "bfloat16", 7, "float32"),
        ("gemma2", "float16", 8, "bfloat16"),
    ],
)
def test_auto_avoids_float16_where_it_overflows(monkeypatch, model_type, saved, capability, chosen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 5))
    assert choose_dtype("auto", getattr(torch, saved), torch.device("cuda"), model_type) == getattr(torch, chosen)
