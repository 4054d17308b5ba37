"""Plans, small models and a way to run an engine, for the tests of `inference`."""

import random
from array import array
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import PreTrainedTokenizerFast

from benchmarks.models import tiny
from inference.interface.options import EngineOptions
from inference.local.loading import build_engine
from inference.runners.checks import CHECK_TEXT
from inference.runners.runner import Sizes
from inference.scheduler.blocks import BLOCK_SIZE, blocks_for
from inference.scheduler.plan import Plan, Span
from inference.weights.source import ModelInMemory

VOCABULARY = 203
SIZES = Sizes(max_length=512, max_sequences=8, step_tokens=1024, cache_tokens=2048, window_tokens=2048)


class BareSequence(SimpleNamespace):
    """Has only what a model reads of a Sequence: `tokens` and `blocks`."""

    __hash__ = object.__hash__
    window_blocks, rope_offset, state_slot = (), 0, 0


def small_source(model_type="llama", dtype=torch.float32, **config):
    return tiny(model_type, vocab_size=VOCABULARY, **config).to(dtype).eval().requires_grad_(False)


def word_tokenizer():
    words = list(dict.fromkeys(CHECK_TEXT.split()))
    words += (f"word{number}" for number in range(VOCABULARY - len(words)))
    tokenizer = Tokenizer(WordLevel({word: token for token, word in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def engine_of(source, device="cpu", tokenizer=None, **options):
    """Serves a transformers model."""
    return build_engine(
        ModelInMemory(source, tokenizer or word_tokenizer()), torch.device(device), EngineOptions(**options)
    )


def finish(engine, *requests):
    """Adds the requests, and steps until the engine is idle. Returns each choice's merged output, by key and index."""
    for request in requests:
        assert engine.add(request) is None
    merged = {}
    while len(engine):
        outputs, failures = engine.step()
        assert not failures
        for output in outputs:
            if (earlier := merged.setdefault((output.key, output.index), output)) is not output:
                assert output.position == earlier.position + len(earlier.tokens) and not earlier.finish_reason
                earlier.extend(output)
    return merged


def two_steps(*spans):
    """For each (cached, new), a sequence on scattered blocks. The first plan fills the cache for the second."""
    rng = random.Random(0)
    free = rng.sample(range(SIZES.cache_tokens // BLOCK_SIZE), SIZES.cache_tokens // BLOCK_SIZE)
    first, second = [], []
    for slot, (cached, new) in enumerate(spans):
        tokens = rng.choices(range(VOCABULARY), k=cached + new)
        sequence = BareSequence(tokens=tokens, blocks=array("q", [free.pop() for _ in range(blocks_for(len(tokens)))]))
        sequence.state_slot = slot
        first += [Span(sequence, 0, cached, False)] * bool(cached)
        second.append(Span(sequence, cached, cached + new, True))
    return Plan(first), Plan(second)


@torch.inference_mode()
def spoil(model):
    """Fills the KV cache and the states with NaN, so that reading a slot before it is written shows in the output."""
    if isinstance(model.cache, list):
        model.states.slots.fill_(torch.nan)
        for layer in model.cache:
            layer.keys.fill_(torch.nan)
            layer.values.fill_(torch.nan)
    else:
        model.cache.view("int16").fill(-1)
        model.states.fill(torch.nan)


@torch.inference_mode()
def logits_of(model, tokens):
    """Runs a prompt in the first blocks of the model's cache, and returns the logits for the next token."""
    sequence = BareSequence(tokens=tokens, blocks=array("q", range(blocks_for(len(tokens)))))
    return model.run(Plan([Span(sequence, 0, len(tokens), True)])).clone()


def spread_between(found, expected):
    return ((found - expected).std() / expected.std()).item()


def assert_close(found, expected, dtype):
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    scale = max(1.0, expected.float().std().item()) if expected.numel() > 1 else 1.0
    torch.testing.assert_close(found.float().cpu(), expected.float().cpu(), atol=tolerance * scale, rtol=tolerance)
