import pytest
from tokenizers import Tokenizer, decoders, models

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.params import SamplingParams
from inference.text.processor import ProcessorFactory


def run(tokenizer, tokens, stops=(), prompt=(1,)):
    """Each token's output, for a choice whose last allowed token is the last of `tokens`."""
    params = SamplingParams(max_tokens=len(tokens), stop=list(stops))
    factory = ProcessorFactory(tokenizer, ModelCard(999, tokenizer.get_vocab_size(), [], {}, None, {}, []))
    [processor] = factory.create(EngineRequest("a", [list(prompt)], params))
    return [processor.append(token) for token in tokens if not processor.finish_reason]


def ids(tokenizer, *pieces):
    return [token for piece in pieces for token in tokenizer.encode(piece).ids]


def texts(outputs):
    return [text for output in outputs for text in output.texts]


@pytest.mark.parametrize("text", ["🦩🦩 and 👩‍🔬", "日本語のテキスト", "naïve \0 nul"])
def test_a_character_that_spans_tokens_is_released_whole(tokenizer, text):
    released = texts(run(tokenizer, ids(tokenizer, text)))
    assert "".join(released) == text


def test_a_character_cut_by_the_end_is_dropped(tokenizer):
    tokens = ids(tokenizer, "ok 🦩")
    assert "".join(texts(run(tokenizer, tokens[:-1]))) == "ok "


def test_a_space_is_kept_by_a_tokenizer_that_drops_it_from_a_lone_token():
    tokenizer = Tokenizer(models.WordLevel({"▁Hello": 0, "▁wide": 1, "▁world": 2}, unk_token="▁Hello"))
    tokenizer.decoder = decoders.Metaspace()
    assert tokenizer.decode([1]) == "wide"
    assert texts(run(tokenizer, [1, 2], prompt=[0])) == [" wide", " world"]


def test_no_part_of_a_stop_string_across_tokens_is_released(tokenizer):
    outputs = run(tokenizer, ids(tokenizer, "one", " two", " three", " four"), ["wo thr"])
    assert [(*o.texts, o.held, o.finish_reason) for o in outputs] == [
        ("one", "", None),
        (" t", "wo", None),
        ("", "", "stop"),
    ]


def test_the_earliest_stop_string_in_the_text_wins(tokenizer):
    [output] = run(tokenizer, ids(tokenizer, " three", " four"), ["ee", "hr"])
    assert (output.texts, output.stop_string) == ([" t"], "hr")


def test_held_text_is_released_when_it_turns_out_not_to_be_a_stop_or_the_output_ends(tokenizer):
    outputs = run(tokenizer, ids(tokenizer, " two", " four", " two"), ["two three"])
    assert (texts(outputs), outputs[-1].finish_reason) == ([" ", "two four", " two"], "length")


def test_a_stop_string_completed_by_the_last_allowed_token_is_a_stop(tokenizer):
    assert run(tokenizer, ids(tokenizer, "one", " two"), ["two"])[-1].finish_reason == "stop"


@pytest.mark.parametrize(
    ("stop", "text", "is_found"),
    [
        ("<|im_start|>", "One", True),
        ("\n<|im_start|>user", "One two", True),
        ("<|im_start|>system", "One two\nuser three", False),
        ("start", "One two\nuser three", False),
    ],
)
def test_a_stop_string_may_name_a_special_token_which_is_never_sent(tokenizer, stop, text, is_found):
    outputs = run(tokenizer, ids(tokenizer, "One<|im_start|> two\n<|im_start|>user three"), [stop])
    assert ("".join(texts(outputs)), outputs[-1].stop_string) == (text, stop if is_found else None)
    assert not any("<" in output.held for output in outputs)
