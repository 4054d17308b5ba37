"""The manual mentions every error code, body field, setting and engine flag, and stays short."""

import re
from pathlib import Path

from django.core.management import get_commands

from requests_app.api.ollama.bodies import Options
from requests_app.api.openai.bodies import ChatBody, CompletionBody
from requests_app.api.openai.responses.input import ResponseBody
from requests_app.api.pooling.bodies import EmbeddingBody, RerankBody
from requests_app.core.errors import CODES
from requests_app.management.engine_flags import FLAGS

ROOT = Path(__file__).parents[1]


def missing_from(page, names):
    text = (ROOT / "docs" / page).read_text()
    return [name for name in names if not re.search(rf"`{name}\b", text)]


def test_every_error_code_and_body_field_is_documented():
    fields = [*ChatBody.model_fields, *CompletionBody.model_fields, *ChatBody.harmless]
    assert missing_from("api/generation.md", [*CODES, *fields]) == []
    assert missing_from("models/features.md", [*EmbeddingBody.model_fields, *RerankBody.model_fields]) == []
    own_fields = ResponseBody.model_fields.keys() - ChatBody.model_fields.keys()
    assert missing_from("api/responses.md", own_fields) == []


def test_every_setting_and_engine_flag_is_documented():
    source = "".join(
        (ROOT / "platform/reins" / name).read_text() for name in ("settings.py", "environment.py", "backends/config.py")
    )
    flags = [f"--{name.replace('_', '-')}" for name in FLAGS]
    assert missing_from("operating/settings.md", re.findall(r'"(REINS_\w+|[A-Z]+_URL)"', source)) == []
    assert missing_from("models/config.md", flags) == []


def test_every_command_and_option_of_ollamas_is_documented():
    commands = [name for name, app in get_commands().items() if app in ("reins", "requests_app")]
    assert missing_from("operating/settings.md", [f"reins {name}" for name in commands]) == []
    assert missing_from("api/protocols.md", Options.model_fields) == []


def test_the_manual_can_be_finished():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    assert len(pages) <= 25
    assert sum(len(page.read_text().split()) for page in pages) <= 30_000
