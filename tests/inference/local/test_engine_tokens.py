"""In float32, greedy output equals transformers' `generate`, however the engine schedules it."""

import random
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.models import FAMILIES, GPT2, SMOL
from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.loading import load_engine
from inference.models.checkpoint import locate, rope_switch
from inference.scheduler.blocks import BLOCK_SIZE, BlockPool
from inference.scheduler.cache import KVCache
from inference.scheduler.managers import WindowManager
from inference.scheduler.scheduler import Scheduler
from tests.inference.rigs import VOCABULARY, finish, small_source, spoil

NEW_TOKENS = 20
STORY = (
    "The lighthouse keeper climbed the stairs each evening at six, carrying a can of oil and a book of tides. "
    "One winter a ship appeared that was on no schedule, and it showed no lights at all. He wrote down the hour, "
    "the wind and the height of the sea, and then he did something that the rules forbade: "
)
TEXTS = [STORY + "he", "The capital of France is", "def fibonacci(n):\n", STORY + "that night, the old man"]
MODELS = {
    "smollm2": SMOL,
    "distilgpt2": GPT2,
    "llama-odd-sizes": {"model_type": "llama", "head_dim": 96, "hidden_size": 72, "intermediate_size": 100},
    "llama-odd-heads": {"model_type": "llama", "head_dim": 24},
    **FAMILIES,
}
# These cover a real model, both paths, biases, windows, shared keys, experts, sinks and longrope. The rest are slow.
QUICK = {"smollm2-fused", "llama-fused", "gemma4-fused", "gpt-oss-fused", "gemma2-general", "phi3-general"}
CASES = [
    pytest.param((name, path), id=f"{name}-{path}", marks=() if f"{name}-{path}" in QUICK else pytest.mark.slow)
    for path in ("fused", "general")
    for name in MODELS
    if (name, path) != ("smollm2", "general")
]


@dataclass
class Case:
    engine: object
    own_scheduler: object
    config: object
    prompts: list
    expected: list
    logprobs: list

    def schedule(self, blocks=64, step_tokens=256):
        """Layers with a window get so few blocks that each is soon written again."""
        window = max(spec.window or 0 for spec in self.engine.model.cache_specs)
        windows = window and WindowManager(BlockPool(min(blocks, 16)), window, ahead=BLOCK_SIZE)
        cache = KVCache(BlockPool(blocks), windows, rope_switch(self.config))
        self.engine.scheduler = Scheduler(cache, max_sequences=8, step_tokens=step_tokens)
        return self.engine.scheduler

    def start(self, index, generated=(), **params):
        """Returns the sequence."""
        params = SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True, **params)
        choice = OpenChoice(0, generated, len(generated))
        self.engine.add(EngineRequest(str(index), [self.prompts[index]], params, [choice]))
        return self.engine.scheduler.requests[str(index)][0]

    def finish(self, *sequences):
        finish(self.engine)
        assert self.engine.cache_tokens_used == 0
        return [sequence.tokens[sequence.prompt_length :] for sequence in sequences]


def letter_tokenizer():
    """Some families rebuild a saved tokenizer as a BPE, so it cannot be one of words."""
    letters = sorted(ByteLevel.alphabet())[:VOCABULARY]
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE({each: at for at, each in enumerate(letters)}, [])))


def generate(source, prompt):
    """Returns the tokens and their logprobs."""
    output = source.generate(
        torch.tensor([prompt]),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        use_cache=not rope_switch(source.config),  # not every version drops its cache at the switch, as it means to
    )
    best, second = torch.cat(output.logits).log_softmax(dim=1).topk(2).values.T
    assert (best - second).min() > 1e-4, "rounding would decide this prompt's output, so it proves nothing"
    return output.sequences[0, -NEW_TOKENS:].tolist(), best.tolist()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @cache
    def work_out(name):
        if isinstance(model := MODELS[name], str):
            prompts = list(map(AutoTokenizer.from_pretrained(locate(model)).encode, TEXTS))
        else:
            small_source(**model).save_pretrained(model := str(tmp_path_factory.mktemp(name)))
            letter_tokenizer().save_pretrained(model)
            story = random.Random(0).choices(range(3, VOCABULARY), k=150)
            # The first outgrows ROPE_SWITCH. The last is beyond it from the start, and six windows long.
            prompts = [story[:70], [7], story[-16:], [*story[:66], 5, 6], story]
        source = AutoModelForCausalLM.from_pretrained(locate(model), dtype=torch.float32, attn_implementation="eager")
        source.generation_config.eos_token_id = None
        return (
            model,
            source.config,
            prompts,
            *map(list, zip(*(generate(source, each) for each in prompts), strict=True)),
        )

    return work_out


@pytest.fixture(scope="module", params=CASES)
def case(request, reference):
    name, path = request.param
    model, *expected = reference(name)
    sizes = {"kv_cache_tokens": 2048, "max_sequences": 8}  # layers with a window then get a smaller cache
    engine, _ = load_engine(EngineOptions(model, dtype="float32", fused=path == "fused", **sizes))
    assert engine.model.description.startswith(path) or name not in FAMILIES
    engine.overlap = engine.overlap or path == "general"  # as on a GPU
    spoil(engine.model)
    return Case(engine, engine.scheduler, *expected)


def test_alone_in_the_cache_that_loading_has_made(case):
    case.engine.scheduler = case.own_scheduler
    for index in 0, -1:
        case.engine.scheduler.cache.reset_prefix_cache()
        sequence = case.start(index, top_logprobs=0)
        [output] = finish(case.engine).values()
        assert sequence.tokens[sequence.prompt_length :] == case.expected[index]
        assert [marks["logprobs"][0][1] for marks in output.marks] == pytest.approx(case.logprobs[index], abs=1e-3)


def test_in_a_batch_that_mixes_prompts_with_decoding(case):
    case.schedule()
    sequences, order = [], (1, 0, *range(2, len(case.prompts)))
    for index in order:
        sequences.append(case.start(index))
        case.engine.step()
        case.engine.step()
    assert case.finish(*sequences) == [case.expected[index] for index in order]


def test_with_a_chunked_prompt(case):
    case.schedule(step_tokens=13)
    sequence = case.start(-1)
    assert case.engine.step().outputs == []
    assert case.finish(sequence) == case.expected[-1:]


def test_with_a_reused_prefix(case):
    case.schedule()
    case.finish(case.start(0))
    for index in range(3, len(case.prompts)):
        sequence = case.start(index)
        assert case.finish(sequence) == [case.expected[index]]
        assert sequence.processor.cached_tokens >= 48


def test_with_drafts_of_which_some_are_wrong(case):
    case.schedule()
    expected = case.expected[0]
    sequence = case.start(0, prediction=[*expected[:14], expected[14] ^ 1, *expected[15:]])
    [output] = finish(case.engine).values()
    assert sequence.tokens[sequence.prompt_length :] == expected and output.accepted_drafts


def test_with_a_prefix_shared_in_the_step_that_computes_it(case):
    case.schedule()
    first, second = case.start(0), case.start(3)
    assert case.finish(first, second) == [case.expected[0], case.expected[3]]
    assert second.processor.cached_tokens >= 48


def test_after_preemption(case):
    scheduler = case.schedule(blocks=7)
    sequences = [case.start(index) for index in (1, 2, 0)]
    assert case.finish(*sequences) == [case.expected[index] for index in (1, 2, 0)]
    assert scheduler.preemptions > 0


def test_when_continued_from_stored_tokens(case):
    case.schedule()
    assert case.finish(case.start(2, generated=case.expected[2][:7])) == [case.expected[2]]
