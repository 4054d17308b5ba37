import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.card import ModelCard
from inference.interface.params import SamplingParams
from inference.text.detokenizer import Detokenizer
from inference.text.processor import ProcessorFactory

QUICK = settings(settings.get_profile("seeded"), max_examples=60)
TEXTS = st.text(st.sampled_from("ab \n\0é日本🦩\u200d\ufffd"), max_size=12)


def byte_fallback():
    """A tokenizer like Llama 2's, which spells an unknown character in tokens of one byte."""
    names = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "本"]
    tokenizer = Tokenizer(models.BPE({name: at for at, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture(scope="module", params=["byte level", "byte fallback"])
def factory(request, tokenizer):
    """Token 0 is a special one in both."""
    tokenizer = tokenizer if request.param == "byte level" else byte_fallback()
    card = ModelCard(9999, tokenizer.get_vocab_size(), [], {}, None, {}, [])
    return ProcessorFactory(tokenizer, card, follows_grammars=False)


def texts(factory, prompt, tokens, stored=(), **params):
    request = EngineRequest("a", [prompt], SamplingParams(**params), [OpenChoice(0, stored, len(stored))])
    [processor] = factory.create(request)
    return [processor.append(token).texts[0] for token in tokens]


@QUICK
@given(text=TEXTS)
def test_a_text_cut_anywhere_into_prompt_and_output_loses_no_character(factory, text):
    tokens = [0, *factory.tokenizer.encode(text).ids]
    whole = "".join(texts(factory, [0], tokens[1:]))
    assert whole == factory.tokenizer.decode(tokens)
    for cut in range(1, len(tokens)):
        prompt, rest = tokens[:cut], tokens[cut:]
        assert "".join(texts(factory, [0], prompt[1:]) + texts(factory, prompt, rest)) == whole


@pytest.mark.parametrize("text", ["a日🦩", "a\n🦩 b", "日🦩"])
def test_an_echo_that_ends_inside_a_character_is_completed_by_the_output(factory, text):
    tokens = factory.tokenizer.encode(text).ids
    for cut in range(2, len(tokens)):
        echo = factory.tokenizer.decode(tokens[:cut], skip_special_tokens=False)
        assert "".join(texts(factory, tokens[:cut], tokens[cut:], echoes=[echo])) == text


@QUICK
@given(tokens=st.lists(st.integers(0, 270), min_size=2, max_size=12))
def test_any_tokens_give_the_same_text_wherever_they_are_resumed(factory, tokens):
    prompt, output = tokens[:1], tokens[1:]
    whole = texts(factory, prompt, output, stop=["a\0never"])
    "".join(whole).encode()
    for cut in range(len(output)):
        assert texts(factory, prompt, output[cut:], output[:cut], stop=["a\0never"]) == whole[cut:]


def test_a_character_that_the_prompt_began_and_the_output_does_not_complete_leaves_no_mark(factory):
    tokens = factory.tokenizer.encode("a🦩b").ids
    assert texts(factory, tokens[:-2], tokens[-1:]) == ["b"]


@pytest.mark.parametrize("kind", ["special", "part of a character", "unknown"])
def test_tokens_that_never_form_a_character_are_not_decoded_again_and_again(factory, kind):
    token = {"special": 0, "part of a character": factory.tokenizer.encode("🦩").ids[-1], "unknown": 10**6}[kind]
    detokenizer, lengths = Detokenizer(factory.vocabulary, factory.tokenizer.encode("a").ids), []
    detokenizer._decode = lambda ids: lengths.append(len(ids)) or factory.tokenizer.decode(ids)
    text = "".join(map(detokenizer.push, [token] * 500 + factory.tokenizer.encode("a a").ids[-1:]))
    assert max(lengths) <= 2
    assert text == ("\ufffd" * 500 if kind == "part of a character" else "") + " a"
