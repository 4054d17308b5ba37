"""`--chat-template` and `--response-format`."""

from argparse import ArgumentParser

import pytest

from inference.interface.card import ModelCard
from inference.interface.errors import ModelError
from inference.text.chat_setup import set_up_chat
from requests_app.management import engine_flags
from tests.harness import templates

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
    assert card_with("--chat-template", templates.path_of("gemma4")).response_format is None
    assert "cannot read" in caplog.text
