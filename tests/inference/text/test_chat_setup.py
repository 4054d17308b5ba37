"""`--chat-template` and `--response-format`."""

import json
from argparse import ArgumentParser

import pytest
from transformers import AutoTokenizer, GenerationConfig, LlamaConfig

from inference.interface.card import ModelCard
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.models import checkpoint
from inference.text.chat_setup import set_up_chat
from inference.text.prompts import PromptEncoder
from requests_app.management import engine_flags
from tests.harness import templates
from tests.inference.rigs import word_tokenizer

CARD = ModelCard(999, 999, [0], {}, None, templates.SPECIAL_TOKENS, ["completions"])


def card_with(*flags):
    engine_flags.add_engine_flags(parser := ArgumentParser())
    return set_up_chat(CARD, engine_flags.engine_options(vars(parser.parse_args(map(str, flags)))))


def test_a_template_makes_a_base_model_chat_and_decides_the_format_unless_that_is_given():
    flags = "--chat-template", templates.path_of("qwen3_6")
    assert "chat" not in card_with().features and "chat" in card_with(*flags).features
    assert card_with(*flags).response_format == "qwen3_coder"
    assert card_with(*flags, "--response-format", "glm").response_format == "glm"


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    clean, saved = templates.path_of("qwen2_5"), tmp_path / "saved.jinja"
    saved.write_text(clean.read_text(), "utf-8-sig", newline="\r\n")
    assert card_with("--chat-template", saved) == card_with("--chat-template", clean)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b" \r\n", "is empty"),
        ("{{ messages }}".encode("utf-16"), "cannot be read"),
        (b"{% for message in messages %}", "endfor"),
        (b"Hello", "would leave some of these messages out"),
    ],
)
def test_a_template_that_cannot_be_used_stops_start_up_with_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(ModelError, match=f"(?s)--chat-template.*{cause}"):
        card_with("--chat-template", tmp_path / "chat.jinja")


def test_calls_that_no_format_reads_get_a_warning(caplog):
    assert card_with("--chat-template", templates.path_of("lfm2_v2")).response_format is None
    assert "cannot read" in caplog.text


def described(tokenizer, ends=()):
    generation = GenerationConfig(eos_token_id=list(ends) or None)
    return checkpoint.describe(LlamaConfig(), generation, tokenizer, 999, EngineOptions())


@pytest.mark.parametrize("in_files_of_their_own", [True, False])
def test_the_template_for_tools_is_used_when_there_are_tools(tmp_path, in_files_of_their_own):
    saved = word_tokenizer()
    plain = "\n{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}\n  \n"
    saved.chat_template = {"default": plain, "tool_use": templates.path_of("qwen3_coder").read_text()}
    saved.save_pretrained(tmp_path, save_jinja_files=in_files_of_their_own)
    assert ("chat_template" in json.loads((tmp_path / "tokenizer_config.json").read_text())) != in_files_of_their_own
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    encoder, messages = (
        PromptEncoder(tokenizer.backend_tokenizer, described(tokenizer)),
        [{"role": "user", "content": "Hi"}],
    )
    assert encoder.card.response_format == "qwen3_coder"
    for tools in None, [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]:
        expected = tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True)
        assert encoder.lay_out(messages, {}, tools or []).text == expected


@pytest.mark.parametrize(
    ("name", "configured", "ends"),
    [("gptoss", "<|return|> <|end|>", "<|return|> <|call|>"), ("gemma4", "<eos>", "<eos> <turn|> <|tool_response>")],
)
def test_a_reply_ends_where_its_format_says_whatever_the_configuration_has(name, configured, ends):
    tokenizer = word_tokenizer()
    tokenizer.add_tokens(f"{configured} {ends}".split(), special_tokens=True)
    tokenizer.chat_template = templates.path_of(name).read_text()
    card = described(tokenizer, tokenizer.convert_tokens_to_ids(configured.split()))
    assert tokenizer.convert_ids_to_tokens(card.end_tokens) == ends.split()
