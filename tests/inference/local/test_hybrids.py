"""Models with recurrent layers give transformers' greedy tokens in float32, however the engine schedules them."""

import random
from functools import cache

import pytest
import torch

from benchmarks.models import HYBRIDS
from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.card import SPECULATION
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.loading import load_engine
from inference.scheduler.blocks import BlockPool
from inference.scheduler.cache import KVCache
from inference.scheduler.recurrent import StateManager
from inference.scheduler.scheduler import Scheduler
from tests.inference.kernels.invariance import assert_batching_changes_no_bit
from tests.inference.local.test_engine_tokens import NEW_TOKENS, Case, letter_tokenizer
from tests.inference.rigs import SIZES, VOCABULARY, assert_close, engine_of, finish, logits_of, small_source, spoil
from tests.inference.rigs import spread_between as spread

STORY = random.Random(0).choices(range(3, VOCABULARY), k=120)
PROMPTS = [STORY[:70], [7], STORY[-16:], [*STORY[:66], 5, 6], STORY]
QUICK = {"qwen3.5-fused", "qwen3.5-general", "nemotron-h-moe-fused", "lfm2-fused"}
CASES = [
    pytest.param((name, path), id=f"{name}-{path}", marks=() if f"{name}-{path}" in QUICK else pytest.mark.slow)
    for name in HYBRIDS
    for path in ("fused", "general")
    if path == "fused" or name in ("qwen3.5", "granite-h")
]


class HybridCase(Case):
    def schedule(self, blocks=64, step_tokens=256):
        cache = KVCache(BlockPool(blocks), states=StateManager(BlockPool(24)))
        self.engine.scheduler = Scheduler(cache, max_sequences=8, step_tokens=step_tokens)
        spoil(self.engine.model)
        return self.engine.scheduler


def generate(source, prompt):
    """Returns the tokens and their logprobs."""
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ids = torch.tensor([prompt])
    output = source.generate(ids, attention_mask=torch.ones_like(ids), eos_token_id=None, **options)
    best, second = torch.cat(output.logits).log_softmax(dim=1).topk(2).values.T
    assert (best - second).min() > 1e-4, "rounding would decide this prompt's output, so it proves nothing"
    return output.sequences[0, -NEW_TOKENS:].tolist(), best.tolist()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @cache
    def work_out(name):
        source, folder = small_source(**HYBRIDS[name]), str(tmp_path_factory.mktemp(name))
        source.save_pretrained(folder)
        letter_tokenizer().save_pretrained(folder)
        return folder, source, *map(list, zip(*(generate(source, each) for each in PROMPTS), strict=True))

    return work_out


@pytest.fixture(scope="module", params=CASES)
def case(request, reference):
    name, path = request.param
    folder, source, *expected = reference(name)
    sizes = {"kv_cache_tokens": 2048, "max_sequences": 8}
    engine, _ = load_engine(EngineOptions(folder, dtype="float32", fused=path == "fused", **sizes))
    assert engine.model.description.startswith(path)
    engine.overlap = engine.overlap or path == "general"  # as on a GPU
    case = HybridCase(engine, engine.scheduler, source.config, PROMPTS, *expected)
    case.source = source
    return case


def test_alone_in_the_cache_that_loading_has_made(case):
    case.engine.scheduler = case.own_scheduler
    for index in 0, -1:
        case.engine.scheduler.cache.reset_prefix_cache()
        spoil(case.engine.model)
        case.start(index, top_logprobs=0)
        [output] = finish(case.engine).values()
        assert output.tokens == case.expected[index]
        assert [marks["logprobs"][0][1] for marks in output.marks] == pytest.approx(case.logprobs[index], abs=1e-3)


def test_in_a_batch_that_mixes_prompts_with_decoding(case):
    case.schedule()
    sequences, order = [], (1, 0, 2, 3, 4)
    for index in order:
        sequences.append(case.start(index))
        case.engine.step()
        case.engine.step()
    assert case.finish(*sequences) == [case.expected[index] for index in order]


def test_with_a_prompt_in_chunks_that_are_shorter_than_a_convolution(case):
    case.schedule(step_tokens=2)
    assert case.finish(case.start(2)) == [case.expected[2]]
    case.schedule(step_tokens=13)
    assert case.finish(case.start(-1)) == case.expected[-1:]


def test_from_the_states_that_an_earlier_prompt_and_its_output_have_saved(case):
    case.schedule()
    case.finish(case.start(0))
    rewritten = case.start(3)
    assert case.finish(rewritten) == [case.expected[3]] and rewritten.processor.cached_tokens == 48
    prompt = [*PROMPTS[0], *case.expected[0], 9, 8]
    request = EngineRequest("next", [prompt], SamplingParams(NEW_TOKENS, temperature=0, ignore_eos=True))
    output = finish(case.engine, request)["next", 0]
    assert (output.tokens, output.cached_tokens) == (generate(case.source, prompt)[0], 80)


def test_prompts_that_arrive_together_compute_their_prefix_once(case):
    case.schedule()
    sequences = [case.start(index) for index in (4, 0, 3)]
    assert case.finish(*sequences) == [case.expected[index] for index in (4, 0, 3)]
    assert [each.processor.cached_tokens for each in sequences] == [0, 64, 64]


def test_after_preemption(case):
    scheduler = case.schedule(blocks=7)
    sequences = [case.start(index) for index in (1, 2, 0)]
    assert case.finish(*sequences) == [case.expected[index] for index in (1, 2, 0)]
    assert scheduler.preemptions > 0


def test_when_continued_from_stored_tokens(case):
    case.schedule()
    assert case.finish(case.start(2, generated=case.expected[2][:7])) == [case.expected[2]]


def test_a_step_that_runs_out_of_memory_leaves_no_spoilt_state(case, monkeypatch):
    scheduler, model = case.schedule(), case.engine.model

    def break_off(plan, drawn):
        monkeypatch.undo()
        assert plan.saves
        spoil(model)
        raise MemoryError

    monkeypatch.setattr(model, "run", break_off)
    assert case.finish(case.start(0)) == case.expected[:1] and scheduler.preemptions


def test_nothing_is_drafted(case):
    case.schedule()
    case.start(0, prediction=case.expected[0])
    [output] = finish(case.engine).values()
    assert output.tokens == case.expected[0] and not output.accepted_drafts
    assert SPECULATION not in case.engine.card.features


def test_choices_are_as_if_each_had_computed_the_prompt():
    engine = engine_of(small_source(**HYBRIDS["granite-h"]), kv_cache_tokens=1024)
    params = SamplingParams(8, n=3, seed=1, ignore_eos=True)
    together = finish(engine, EngineRequest("a", [STORY], params, [OpenChoice(index) for index in range(3)]))
    assert len({tuple(output.tokens) for output in together.values()}) == 3
    assert [together["a", index].cached_tokens for index in range(3)] == [0, 112, 112]
    engine.scheduler.cache.reset_prefix_cache()
    alone = finish(engine, EngineRequest("a", [STORY], params, [OpenChoice(2)]))["a", 2]
    assert (alone.tokens, alone.cached_tokens) == (together["a", 2].tokens, 0)


def test_the_cpus_kernels_take_odd_sizes_and_no_bit_depends_on_chunking_batching_or_threads():
    odd = {"linear_key_head_dim": 7, "linear_value_head_dim": 90, "linear_conv_kernel_dim": 3}
    source = small_source(**HYBRIDS["qwen3.5"] | odd)
    model = engine_of(source, device="cpu", dtype="float32", kv_cache_tokens=64).model
    assert model.description.startswith("fused")
    model.allocate(SIZES)
    spoil(model)
    assert_close(logits_of(model, STORY), source(torch.tensor([STORY])).logits[0, -1:], torch.float32)
    assert_batching_changes_no_bit(model)


@pytest.mark.parametrize(
    ("family", "options", "most"),
    [
        ("qwen3.5", {"quantize": "int8"}, 0.1),
        pytest.param("granite-h-moe", {"quantize": "int4"}, 0.6, marks=pytest.mark.slow),
        pytest.param("qwen3-next", {"dtype": "bfloat16", "fused": False}, 0.2, marks=pytest.mark.slow),
        pytest.param("nemotron-h", {"dtype": "float16"}, 0.02, marks=pytest.mark.slow),
    ],
)
def test_fewer_bits_give_nearly_the_same_logits(family, options, most):
    source = small_source(**HYBRIDS[family], initializer_range=0.05)
    found = logits_of(engine_of(source, kv_cache_tokens=128, **options).model, STORY)
    assert 0 < spread(found, source(torch.tensor([STORY])).logits[0, -1:]) < most
