"""With LoRA adapters, greedy output in float32 equals peft's, however the engine schedules it."""

import gc
import random
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import gguf_files, quantized_checkpoints
from benchmarks.models import FAMILIES, SMOL, smol_tokenizer, tiny
from inference.interface.backend import EngineRequest
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.loading import load_engine
from inference.models.checkpoint import locate
from inference.runners.cpu.runner import CpuRunner
from tests.inference.peft_adapters import greedy, load_all, output_of, save_kinds, start, with_adapter
from tests.inference.rigs import VOCABULARY, engine_of, finish, small_source, spoil, word_tokenizer

NEW_TOKENS = 6
STORY = random.Random(0).choices(range(3, VOCABULARY), k=70)
SIZES = {"dtype": "float32", "kv_cache_tokens": 1024, "max_sequences": 8, "step_tokens": 60}
MODELS = {
    "odd-sizes": {"model_type": "llama", "head_dim": 24, "hidden_size": 72, "intermediate_size": 100},
    "gpt2": {"model_type": "gpt2"},
    **FAMILIES,
}
QUICK = {"odd-sizes-fused", "llama-general"}
CASES = [
    pytest.param(name, path, id=f"{name}-{path}", marks=() if f"{name}-{path}" in QUICK else pytest.mark.slow)
    for path, names in (("fused", MODELS), ("general", ["llama", "gpt2"]))
    for name in names
]


def assert_like_peft(engine, source, folders, story=STORY):
    load_all(engine, folders)
    models = {name: with_adapter(source, folders.get(name)) for name in (None, *folders)}
    expected = {name: greedy(model, story, NEW_TOKENS) for name, model in models.items()}
    assert len(set(map(tuple, expected.values()))) == len(models)
    spoil(engine.model)

    for name in models:  # alone, in two chunks. No model finds another's prompt in the cache
        sequence = start(engine, "alone", story, name, NEW_TOKENS)
        finish(engine)
        assert (output_of(sequence), sequence.processor.cached_tokens) == (expected[name], 0)

    # From the cache, in one batch with a short prompt for each, so that an adapter's rows are not consecutive.
    cached = {name: start(engine, f"cached {name}", story, name, NEW_TOKENS) for name in models}
    short = {name: start(engine, f"short {name}", story[50:55], name, NEW_TOKENS) for name in models}
    engine.step(), engine.step(), engine.step()
    engine.scheduler._preempt(short["rslora"])
    finish(engine)
    assert {name: output_of(each) for name, each in cached.items()} == expected
    assert all(each.processor.cached_tokens >= 48 for each in cached.values())
    for name, sequence in short.items():
        assert output_of(sequence) == greedy(models[name], story[50:55], NEW_TOKENS)

    # As after a crash, with a prediction whose tokens are verified in the same step.
    engine.scheduler.cache.reset_prefix_cache()
    resumed = start(engine, "resumed", story, "patterns", NEW_TOKENS, expected["patterns"][:2])
    drafted = start(engine, "drafted", story, "usual", NEW_TOKENS, prediction=expected["usual"])
    finish(engine)
    assert [output_of(resumed), output_of(drafted)] == [expected["patterns"], expected["usual"]]


@pytest.mark.parametrize(("name", "path"), CASES)
def test_greedy_tokens_are_pefts_own(tmp_path, name, path):
    source = small_source(**MODELS[name])
    engine = engine_of(source, fused=path == "fused", **SIZES)
    assert isinstance(engine.model, CpuRunner) == (path == "fused")
    assert_like_peft(engine, source, save_kinds(tmp_path, source))


@pytest.mark.slow
def test_greedy_tokens_of_a_real_model_are_pefts_own(tmp_path):
    source = AutoModelForCausalLM.from_pretrained(locate(SMOL), dtype=torch.float32).requires_grad_(False)
    story = "The keeper climbed the stairs at six, with a can of oil and a book of tides. " * 3 + "But one night,"
    engine, _ = load_engine(EngineOptions(SMOL, **SIZES))
    assert_like_peft(engine, source, save_kinds(tmp_path, source, 0.7), smol_tokenizer().encode(story))


def logprobs_error(engine, source, folders):
    """How far the logprobs of a prompt are from peft's, at most, as a share of what its adapter changes."""
    load_all(engine, folders)
    prompt = [token % source.config.vocab_size for token in STORY[:30]]
    params = SamplingParams(1, top_logprobs=0, echoes=[""])
    outputs = finish(engine, *(EngineRequest(name, [prompt], params, adapter=name) for name in folders))

    def of_peft(folder):
        logits = with_adapter(source, folder)(torch.tensor([prompt])).logits[0, :-1]
        return logits.log_softmax(dim=1)[range(len(prompt) - 1), prompt[1:]]

    errors, base = [], of_peft(None)
    for name, folder in folders.items():
        logprobs = [each[1] for marks in outputs[name, 0].marks if marks for each in marks["logprobs"]]
        expected = of_peft(folder)
        errors.append((torch.tensor(logprobs[1 : len(prompt)]) - expected).norm() / (expected - base).norm())
    return max(errors)


@pytest.mark.parametrize(("fused", "tolerance"), [(True, 0.1), (False, 1e-3)])
def test_an_adapter_fits_a_gguf_file_whose_queries_and_keys_are_permuted(tmp_path, fused, tolerance):
    source = tiny("llama", vocab_size=len(gguf_files.TOKENS), initializer_range=0.1).eval().requires_grad_(False)
    path = gguf_files.save(tmp_path / "m.gguf", source, {"": "Q8_0", "attn_k": "F16"})
    engine, _ = load_engine(EngineOptions(str(path), fused=fused, **SIZES))
    assert logprobs_error(engine, source, save_kinds(tmp_path, source)) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize(("fused", "tolerance"), [(True, 0.15), (False, 1e-3)])
def test_an_adapter_fits_layers_that_each_read_their_inputs_in_another_order(tmp_path, fused, tolerance):
    source = small_source(initializer_range=0.1)
    quantized_checkpoints.save(tmp_path, source, "gptq-act-order")
    word_tokenizer().save_pretrained(tmp_path)
    engine, _ = load_engine(EngineOptions(str(tmp_path), fused=fused, **SIZES))
    assert logprobs_error(engine, source, save_kinds(tmp_path / "adapters", source)) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "bfloat16", "quantize": "int8"}])
def test_adapters_in_bfloat16_are_close_to_pefts(tmp_path, options):
    source = small_source(initializer_range=0.1).bfloat16().float()
    assert logprobs_error(engine_of(source, **SIZES | options), source, save_kinds(tmp_path, source)) < 0.15


def test_a_request_keeps_its_adapter_when_the_key_gets_other_weights(tmp_path):
    source = small_source()
    engine, folders = engine_of(source, **SIZES), save_kinds(tmp_path, source)
    load_all(engine, {"a": folders["usual"]})
    old = start(engine, "old", STORY, "a", NEW_TOKENS)
    engine.step(), engine.step(), engine.step()
    load_all(engine, {"a": folders["rslora"]})
    new = start(engine, "new", STORY, "a", NEW_TOKENS)
    engine.remove_adapter("a")
    assert engine.add(EngineRequest("late", [STORY], SamplingParams(), adapter="a")).kind == "blameless"
    finish(engine)
    for sequence, name in (old, "usual"), (new, "rslora"):
        assert output_of(sequence) == greedy(with_adapter(source, folders[name]), STORY, NEW_TOKENS)
    assert new.processor.cached_tokens == 0

    adapters = [weakref.ref(each.adapter) for each in (old, new)]
    del old, new, sequence
    gc.collect()
    assert [each() for each in adapters] == [None, None]
