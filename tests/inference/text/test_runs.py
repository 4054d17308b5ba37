"""A run of tokens gives the same output as its tokens do one at a time, and no token ends an output unforeseen."""

import random
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.params import SamplingParams
from inference.text.endings import Endings
from inference.text.processor import OutputProcessor, ProcessorFactory
from inference.text.vocabulary import Vocabulary
from tests.inference.text.test_detokenizer import byte_fallback
from tests.inference.text.test_parsers import TAGGED, TOOLS

WORDS = ["a b", " ab", " a", "\n\n", " ", "b.", "本"]
RARE = ["🦩", "\ufffd", "<", "<think>", "</think>", TAGGED, "<|channel|>analysis<|message|>", "<|end|>"]
SETTINGS = {
    "max_tokens": [None, 1, 17, 30],
    "stop": [[], [], ["never"], ["b.\n"], ["🦩 ", "<th"], ["\ufffd"]],
    "thinking": [None, "open", "possible"],
    "tools": [[], TOOLS],
    "parallel_tool_calls": [True, True, False],
    "return_token_ids": [False, True],
}


def merged(outputs):
    for output in outputs[1:]:
        outputs[0].extend(output)
    return outputs[0]


@pytest.mark.parametrize(("kind", "name"), [("level", "hermes"), ("fallback", "hermes"), ("level", "harmony")])
def test_runs_change_no_piece_and_every_end_is_foreseen(tokenizer, monkeypatch, kind, name):
    def append(processor, token, original=OutputProcessor.append):
        appended.append(token)
        return original(processor, token)

    tokenizer, rng = tokenizer if kind == "level" else byte_fallback(), random.Random(0)
    card = ModelCard(999, tokenizer.get_vocab_size(), [0], {}, None, {}, [], response_format=name)
    factory, appended, in_runs = ProcessorFactory(tokenizer, card), [], 0
    endings = Endings(factory.vocabulary, card)
    monkeypatch.setattr(OutputProcessor, "append", append)
    for _ in range(300):
        parts = [rng.choice(RARE if rng.random() < 0.06 else WORDS) for _ in range(30)]
        tokens = [token for part in parts for token in tokenizer.encode(part).ids] + [0]
        del tokens[rng.randrange(len(tokens) - 1)]  # which may leave part of a character
        params = SamplingParams(is_reply=True, **{field: rng.choice(values) for field, values in SETTINGS.items()})
        params = replace(params, stop_token_ids=rng.choice([[], [], [rng.choice(tokens)]]))
        request = EngineRequest("a", [tokens[:2]], params)
        [single], [batched], rest = factory.create(request), factory.create(request), tokens[2:]
        endings.learn(tokens)
        expected, found = [], []
        while not single.finish_reason:
            is_due = single.tokens_until_due == 1
            expected.append(single.append(token := rest[len(expected)]))
        assert is_due or endings.classify(np.array([token]))[0] & endings.classes_that_end(params)
        appended.clear()
        while not batched.finish_reason:
            found.append(batched.extend(rest[batched.pieces :][: rng.randrange(1, 9)]))
            assert (found[-1].held, found[-1].held_part) == (
                (last := expected[batched.pieces - 1]).held,
                last.held_part,
            )
        assert merged(found) == merged(expected)
        in_runs += batched.pieces - len(appended)
    assert in_runs > 500


def test_an_ordinary_token_is_not_due_unless_it_could_complete_a_stop_string(tokenizer):
    endings = Endings(Vocabulary(tokenizer), ModelCard(99, tokenizer.get_vocab_size(), [0], {}, None, {}, []))
    tokens = tokenizer.encode("Once upon\n").ids
    endings.learn(tokens)
    is_due = endings.classify(np.array(tokens)) & endings.classes_that_end(SamplingParams(stop=["\n\n", "</s>"])) > 0
    assert is_due.tolist() == [False, False, True]


def test_no_token_is_ordinary_if_the_decoder_looks_at_its_neighbours():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b</w>": 1}, "a"))
    assert Vocabulary(tokenizer).ordinary_text(0) == " a"
    tokenizer.decoder = decoders.BPEDecoder("</w>")
    assert Vocabulary(tokenizer).ordinary_text(0) == ""
