"""A GGUF file's vocabulary, prompts and stops, which are llama.cpp's."""

import json

import pytest
from transformers import GenerationConfig, LlamaConfig

from benchmarks.gguf_files import TOKENS
from inference.interface.options import EngineOptions
from inference.models.checkpoint import describe
from inference.text.prompts import PromptEncoder
from inference.weights.gguf.end_tokens import end_tokens
from inference.weights.gguf.tokenizer import read_tokenizer

SAMPLE = "The  cat's 12345 naïve\tcafés, 🦩!\n\n  <|im_start|>user\nif (x>=10) {return;}  \n"
NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
TEMPLATE = "{{ messages[0].content }}"


def read(fields, metadata=None):
    return read_tokenizer({f"tokenizer.ggml.{key}": value for key, value in fields.items()} | (metadata or {}))


def byte_level(markers, **fields):
    """`markers` has the type of each of the first tokens."""
    plain = TOKENS[4:]
    vocabulary = {"tokens": [*markers, *plain], "token_type": [*markers.values(), *[NORMAL] * len(plain)]}
    return {"model": "gpt2", "pre": "gpt-2", "merges": ["h e", "t he"]} | vocabulary | fields


def test_smollms_tokenizer_is_rebuilt_from_its_vocabulary(tokenizer):
    stored = json.loads(tokenizer.to_str())
    tokens, added = sorted(stored["model"]["vocab"], key=tokenizer.token_to_id), tokenizer.get_added_tokens_decoder()
    fields = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "merges": map(" ".join, stored["model"]["merges"])}
    fields["token_type"] = [3 if number in added else 1 for number in range(len(tokens))]
    ours = read(fields).backend_tokenizer
    assert ours.encode(SAMPLE).ids == tokenizer.encode(SAMPLE).ids
    assert ours.decode(ours.encode(SAMPLE).ids, skip_special_tokens=False) == SAMPLE


def test_a_sentencepiece_vocabulary_merges_by_score_and_falls_back_on_bytes():
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -1, "▁a": -2}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *pieces]
    fields = {"model": "llama", "tokens": tokens, "scores": [0] * 5 + list(pieces.values())}
    fields["token_type"] = [2, 3, 3, 6, 6] + [1] * len(pieces)
    ours = read(fields).backend_tokenizer
    assert ours.encode("abc éab").tokens == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "ab"]
    assert ours.decode(ours.encode("abc éab").ids) == "abc éab"


def test_gemma_4s_vocabulary_merges_as_it_is_listed_and_always_has_a_bos():
    tokens = ["<unk>", "<bos>", "<0x21>", "▁", "a", "b", "\n", "ab", "▁a", "\n\n"]
    fields = {"model": "gemma4", "tokens": tokens, "token_type": [3, 3, 6] + [1] * 7, "bos_token_id": 1}
    ours = read(fields | {"merges": ["\n \n", "▁ a", "a b"], "add_bos_token": False}).backend_tokenizer
    assert ours.encode("ab ab!\n\n").tokens == ["<bos>", "ab", "▁a", "b", "<0x21>", "\n\n"]
    assert ours.decode(ours.encode(" ab!").ids) == " ab!"


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("gpt-4o", ["It's", "Ġcamel", "Case", "Ġ", "123", "4", ";Ċ/"]),
        ("dbrx", ["It", "'s", "ĠcamelCase", "Ġ", "123", "4", ";Ċ", "/"]),
        ("glm4", ["It", "'s", "ĠcamelCase", "Ġ", "123", "4", ";Ċ", "/"]),
        ("refact", ["It", "'s", "ĠcamelCase", "Ġ", "1", "2", "3", "4", ";", "Ċ", "/"]),
    ],
)
def test_text_is_split_as_the_file_names(name, pieces):
    splitter = read(byte_level({}, pre=name)).backend_tokenizer.pre_tokenizer
    assert [piece for piece, _ in splitter.pre_tokenize_str("It's camelCase 1234;\n/")] == pieces


@pytest.mark.parametrize(("name", "spaces"), [("Phi3", []), ("Phi 4", ["Ċ"])])
def test_phi_3s_markers_take_the_spaces_after_them(name, spaces):
    ours = read(byte_level({"<|user|>": CONTROL}), {"general.name": name})
    assert ours.convert_ids_to_tokens(ours.encode("<|user|>\nthe")) == ["<|user|>", *spaces, "the"]


@pytest.mark.parametrize(
    ("adds_bos", "stored", "option", "expected"),
    [
        (True, TEMPLATE, None, ["<s>", "the"]),
        (True, "{{ bos_token }}" + TEMPLATE, None, ["<s>", "the"]),
        (True, "<s>" + TEMPLATE, None, ["<s>", "the"]),
        (True, "<s>" + TEMPLATE, TEMPLATE, ["<s>", "the"]),
        (False, TEMPLATE, None, ["the"]),
        (False, "{{ bos_token }}" + TEMPLATE, None, ["<s>", "the"]),
    ],
)
def test_a_chat_starts_with_one_bos_if_the_file_or_its_template_adds_it(adds_bos, stored, option, expected):
    fields = byte_level({"<s>": CONTROL}, bos_token_id=0, add_bos_token=adds_bos)
    ours = read(fields, {"tokenizer.chat_template": stored})
    card = describe(LlamaConfig(), GenerationConfig(), ours, 99, EngineOptions("m.gguf", chat_template=option))
    encoder = PromptEncoder(ours.backend_tokenizer, card)
    prompt, _ = encoder.encode(encoder.lay_out([{"role": "user", "content": "the"}], {}, ()))
    assert ours.convert_ids_to_tokens(prompt) == expected


@pytest.mark.parametrize("kind", [NORMAL, USER_DEFINED, CONTROL])
@pytest.mark.parametrize("marker", ["<|im_end|>", "<end_of_turn>", "<turn|>", "<|end|>", "<|fim_pad|>"])
def test_a_known_marker_ends_an_output_unseen_whatever_its_type(marker, kind):
    fields = byte_level({"<other>": CONTROL, marker: kind, "<think>": USER_DEFINED}, eos_token_id=0)
    ours = read(fields).backend_tokenizer
    assert end_tokens(fields) == [0, 1]
    assert ours.encode(f"<think>{marker}").ids == [2, 1]
    assert ours.decode([2, 1]) == "<think>"


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (dict.fromkeys(["<|return|>", "<|end|>", "<|call|>"], CONTROL), [0, 2]),
        (dict.fromkeys(["<s>", "</s>"], USER_DEFINED), []),
        ({"</s>": NORMAL}, []),
        ({"<s>": CONTROL, "</s>": USER_DEFINED}, [1]),
    ],
)
def test_the_end_of_a_harmony_message_and_an_html_tag_do_not_end_an_output(markers, expected):
    assert end_tokens(byte_level(markers)) == expected


def test_a_token_that_the_file_names_as_an_end_is_one():
    fields = byte_level({"<|user|>": CONTROL, "<|observation|>": CONTROL}, eot_token_id=0, eom_token_id=1)
    assert end_tokens(fields) == [0, 1]


def test_named_templates_are_all_kept():
    named = {"tokenizer.chat_template.tool_use": "tools", "tokenizer.chat_templates": ["tool_use"]}
    both = read(byte_level({}), named | {"tokenizer.chat_template": "plain"})
    assert both.chat_template == {"default": "plain", "tool_use": "tools"}
    assert read(byte_level({}), named).chat_template == {"default": "tools", "tool_use": "tools"}
