"""The engine that embeds and reranks, on real models and on tiny random ones."""

import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.models import E5, MINILM
from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.card import ModelCard, PoolingCard
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.loading import describe_local, load_local
from inference.models.checkpoint import locate
from inference.runners import bert
from inference.text.inputs import InputEncoder
from requests_app.admission.catalog import ServedModel
from requests_app.admission.costs import CallCosts
from requests_app.admission.pooling import prepare_pooling
from requests_app.admission.requests import PoolingRequest, RequestContext
from tests.inference.local.references import EMBEDDINGS, TEXTS

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
PROMPTS = [[101, *range(1000, 1000 + length), 102] for length in (3, 70, 3, 62, 14)]


@pytest.fixture(scope="module")
def wrapper():
    return AutoTokenizer.from_pretrained(locate(MINILM, with_weights=False))


@pytest.fixture
def save(tmp_path, wrapper):
    """Saves a tiny model in `tmp_path`, with the given modules after its transformer, and returns the model."""

    def save(*modules, model_type="bert", kind=AutoModel, **config):
        torch.manual_seed(0)
        config = (
            SIZES | {"vocab_size": len(wrapper), "initializer_range": 0.2, "num_labels": 1, "pad_token_id": 0} | config
        )
        model = kind.from_config(AutoConfig.for_model(model_type, **config)).eval().requires_grad_(False)
        model.save_pretrained(tmp_path)
        wrapper.save_pretrained(tmp_path)
        listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
        for name, own in modules:
            listed.append({"type": f"sentence_transformers.models.{name}", "path": name})
            (tmp_path / name).mkdir()
            (tmp_path / name / "config.json").write_text(json.dumps(own))
        if modules:
            (tmp_path / "modules.json").write_text(json.dumps(listed))
        return model

    return save


def load(folder, **options):
    return load_local(EngineOptions(str(folder), **options))


def run(engine, prompts, done=0, **params):
    params = SamplingParams(task=engine.card.tasks[0], **params)
    assert engine.add(EngineRequest("a", prompts, params, [OpenChoice(0, [""] * done)])) is None
    found = []
    while len(engine):
        outputs, failures = engine.step()
        assert not failures and outputs[0].position == done + len(found)
        found += [np.frombuffer(vector, "<f4") for vector in outputs[0].vectors]
    return np.array(found)


@pytest.mark.slow
def test_e5_gives_the_vectors_of_sentence_transformers():
    loaded = load(E5)
    vectors = run(loaded.engine, [loaded.engine.tokenizer.encode(text).ids for text in TEXTS])
    np.testing.assert_allclose(vectors[:, :4], EMBEDDINGS[E5], atol=1e-4)
    assert (loaded.engine.card.max_length, "fused" in loaded.details) == (512, True)


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "mpnet"])
def test_every_pooling_mode_and_a_dense_layer(save, tmp_path, model_type):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    model = save(("Pooling", {"pooling_mode": modes}), ("Dense", {}), ("Normalize", {}), model_type=model_type)
    save_file({"linear.weight": (weight := torch.randn(5, 6 * 64) / 50)}, tmp_path / "Dense/model.safetensors")
    expected = []
    for prompt in PROMPTS:
        states = model(torch.tensor([prompt])).last_hidden_state[0]
        kept, weights = states[2:], torch.arange(3.0, len(prompt) + 1)
        pooled = kept[0], kept.amax(0), kept.mean(0), kept.sum(0) / len(kept) ** 0.5, weights @ kept / weights.sum()
        expected.append(F.normalize((weight @ torch.cat([*pooled, kept[-1]])).tanh(), dim=0))
    loaded = load(tmp_path, step_tokens=50)
    assert ("fused" in loaded.details) == (model_type != "mpnet")
    np.testing.assert_allclose(run(loaded.engine, PROMPTS, unpooled_tokens=2), np.array(expected), atol=1e-4)
    np.testing.assert_allclose(run(loaded.engine, PROMPTS, 3, unpooled_tokens=2), np.array(expected[3:]), atol=1e-4)


@pytest.mark.parametrize(("model_type", "fused"), [("bert", True), ("bert", False), ("roberta", True)])
def test_a_reranker_reads_the_tokens_types_and_gives_a_sigmoid(save, tmp_path, model_type, fused):
    model = save(model_type=model_type, kind=AutoModelForSequenceClassification)
    types = [(torch.arange(len(prompt)) >= 3).long()[None] for prompt in PROMPTS]
    logits = [model(torch.tensor([each]), token_type_ids=own).logits for each, own in zip(PROMPTS, types, strict=True)]
    loaded = load(tmp_path, fused=fused)
    assert ("fused" in loaded.details) == fused
    np.testing.assert_allclose(
        run(loaded.engine, PROMPTS, first_segments=[3] * 5), torch.cat(logits).sigmoid(), atol=1e-4
    )


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("nomic_bert", {"auto_map": {"AutoModel": "nomic-ai/code--modeling_hf_nomic_bert.NomicBertModel"}}),
        ("deberta-v2", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
        ("modernbert", {}),
        ("qwen3", {"num_key_value_heads": 2}),
        ("mamba", {}),
    ],
)
def test_other_families_give_the_states_of_transformers(save, tmp_path, model_type, config):
    model = save(("Pooling", {}), model_type=model_type, **config)
    expected = model(torch.tensor(PROMPTS[:1])).last_hidden_state.mean(dim=1)
    np.testing.assert_allclose(run(load(tmp_path, max_model_len=99).engine, PROMPTS[:1]), expected, atol=2e-4)


def test_a_checkpoint_needs_no_pooler_and_may_have_a_head_for_training(save, tmp_path):
    model = save(("Pooling", {}), kind=AutoModelForMaskedLM)
    expected = model.bert(torch.tensor(PROMPTS[:1])).last_hidden_state.mean(dim=1)
    np.testing.assert_allclose(run(load(tmp_path, fused=False).engine, PROMPTS[:1]), expected, atol=1e-4)


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_a_quantized_embedder_stays_close_and_has_its_own_fingerprint(save, tmp_path, model_type):
    save(("Pooling", {}), ("Normalize", {}), model_type=model_type, initializer_range=0.05)
    rounded, exact = load(tmp_path, quantize="int8"), load(tmp_path, fused=False)
    difference = np.linalg.norm(run(rounded.engine, PROMPTS) - run(exact.engine, PROMPTS), axis=1)
    assert 1e-4 < difference.min() <= difference.max() < 0.03
    assert (rounded.quantization, rounded.fingerprint == exact.fingerprint) == ("int8", False)


def test_a_fused_path_that_disagrees_stops_start_up(save, tmp_path, monkeypatch):
    save(("Pooling", {}))
    monkeypatch.setattr(bert.FusedEncoder, "run", lambda self, texts: torch.zeros(len(texts), 64))
    with pytest.raises(ModelError, match="REINS_FUSED=0"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "key"), [("sentence_bert", "tokenizer_args"), ("sentence_roberta", "processor_kwargs")]
)
def test_the_tokenizer_gets_the_models_arguments_but_never_its_trust(save, tmp_path, file, key):
    save(("Pooling", {}))
    arguments = {"do_lower_case": False, "model_max_length": 33, "trust_remote_code": True, "subfolder": "other"}
    (tmp_path / f"{file}_config.json").write_text(json.dumps({key: arguments, "max_seq_length": 77}))
    card, tokenizer, *_ = describe_local(EngineOptions(str(tmp_path)))
    assert (card.max_length, Tokenizer.from_str(tokenizer).encode("Pear pear").tokens[1:-1]) == (33, ["[UNK]", "pear"])


def test_an_argument_that_would_change_the_model_is_refused(save, tmp_path):
    save(("Pooling", {}))
    (tmp_path / "sentence_bert_config.json").write_text('{"model_args": {"dtype": "auto", "default_task": "a"}}')
    with pytest.raises(ModelError, match="sets `default_task`"):
        load(tmp_path)


def test_bfloat16_stays_close_to_float32(save, tmp_path):
    save(("Pooling", {}), ("Normalize", {}), initializer_range=0.05)
    rounded, exact = load(tmp_path, dtype="bfloat16"), load(tmp_path)
    assert "bfloat16, fused" in rounded.details
    assert (run(rounded.engine, PROMPTS) * run(exact.engine, PROMPTS)).sum(axis=1).min() > 0.999


def test_the_models_own_files_give_its_card_and_its_fingerprint(save, tmp_path):
    save(("Pooling", {"pooling_mode_cls_token": True, "include_prompt": False}))
    before = load(tmp_path).fingerprint
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 77}', "utf-8-sig")
    (tmp_path / "config_sentence_transformers.json").write_text('{"prompts": {"q": "Q: "}, "default_prompt_name": "q"}')
    card, _, fingerprint, *_ = describe_local(EngineOptions(str(tmp_path)))
    assert (card.max_length, card.pooling.prompts, card.pooling.pools_prompt) == (77, {"q": "Q: "}, False)
    assert before != fingerprint == load(tmp_path).fingerprint


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_model_that_generates_is_described_as_it_is_loaded(tiny_model, quantize):
    options = EngineOptions(tiny_model, quantize=quantize, max_model_len=512)
    assert describe_local(options)._replace(tokenizer=None) == load_local(options).description._replace(tokenizer=None)


@pytest.mark.parametrize(
    ("modules", "config", "options", "cause"),
    [
        ([("Pooling", {}), ("LSTM", {})], {}, {}, "Transformer, Pooling, LSTM"),
        ([("Pooling", {"pooling_mode": "median"})], {}, {}, "'median'"),
        ([("Pooling", {})], {}, {"kv_cache_tokens": 64}, "--kv-cache-tokens is only for a model that generates"),
        ([("Pooling", {})], {}, {"max_model_len": 513}, "has 512 positions"),
        ([], {"kind": AutoModelForSequenceClassification, "num_labels": 3}, {}, "3 classes"),
        ([("Pooling", {})], {"auto_map": {"AutoModel": "own.AlibiBertModel"}}, {}, "own code, AlibiBertModel"),
        ([("Pooling", {})], {"model_type": "qwen2", "auto_map": {"AutoModel": "own.Qwen2Model"}}, {}, "own code"),
        ([], {}, {"task": "rerank"}, "lack weights"),
    ],
)
def test_a_model_that_would_give_wrong_results_is_refused(save, tmp_path, modules, config, options, cause):
    save(*modules, **config)
    with pytest.raises(ModelError, match=cause):
        load(tmp_path, **options)


def test_users_share_each_step_and_a_faulty_request_fails_alone(save, tmp_path):
    save(("Pooling", {}))
    engine, params = load(tmp_path, step_tokens=50).engine, SamplingParams(task="embed")
    engine.add(EngineRequest("flood", [PROMPTS[0]] * 100, params, owner=1))
    engine.step()
    engine.add(EngineRequest("small", [PROMPTS[0]] * 2, params, owner=2))
    engine.add(EngineRequest("faulty", [[10**6]], params, owner=3))
    outputs, failures = engine.step()
    assert {each.key: each.finish_reason for each in outputs} == {"flood": None, "small": "stop"}
    assert [(each.key, each.code) for each in failures] == [("faulty", "engine_error")]
    engine.abort("flood")
    assert not len(engine) and engine.capacity().idle


@pytest.mark.parametrize(
    ("asked", "prompt"),
    [({}, "any: "), ({"input_type": "document"}, "passage: "), ({"prompt_name": "query"}, "find this: ")],
)
def test_a_prompt_goes_before_the_text_and_is_left_out_of_the_pooling(wrapper, asked, prompt):
    prompts = {"query": "find this: ", "passage": "passage: ", "other": "any: "}
    card = ModelCard(
        20, len(wrapper), [], {}, None, {}, ["embed"], pooling=PoolingCard(8, prompts, "other", False, False)
    )
    model = ServedModel(
        "m", 1, None, "", card, [], InputEncoder(Tokenizer.from_buffer(encoder_of(wrapper).saved), card)
    )
    context = RequestContext(SimpleNamespace(token=None, team=None, key=SimpleNamespace(min_priority=0)))
    prepared = prepare_pooling(PoolingRequest(context, "embed", ["a pear"], "input", **asked), model, CallCosts(1))
    assert prepared.prompts == [wrapper.encode(f"{prompt}a pear")]
    assert prepared.params.unpooled_tokens == len(wrapper.encode(prompt)) - 1


WORDS = st.lists(st.sampled_from(["a", "unbelievably", "日本", "x" * 150, " " * 900, "[SEP]", "\0"]), max_size=25)


@settings(settings.get_profile("seeded"), max_examples=60)
@given(WORDS.map(" ".join), WORDS.map(" ".join), st.integers(5, 20))
def test_texts_and_pairs_are_truncated_as_the_tokenizer_would(wrapper, first, second, limit):
    encoder = encoder_of(wrapper)
    own = Tokenizer.from_buffer(encoder.saved)
    own.enable_truncation(limit)
    tokens, pair = list(encoder.bare([first, second])), own.encode(first, second)
    assert encoder.single(tokens[0], limit, True) == own.encode(first).ids
    assert encoder.pair(*tokens, limit, True) == (pair.ids, pair.type_ids.count(0))


@cache
def encoder_of(wrapper):
    tokenizer = Tokenizer.from_str(wrapper.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encoder = InputEncoder(tokenizer, ModelCard(20, len(wrapper), [], {}, None, {}, []))
    encoder.saved = tokenizer.to_str().encode()
    return encoder
