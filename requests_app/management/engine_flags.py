"""The flags that `engine` and `serve` share."""

import json
import os
import re
from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from django.conf import settings

from inference.interface.card import TASKS
from inference.interface.errors import ModelError
from inference.interface.options import DEFAULT_MODEL, DTYPES, QUANTIZATIONS, EngineOptions
from inference.text.formats import FORMATS
from requests_app.core import limits

# Reins must set these fields of a call itself, to keep its limits, counts and salts.
OWN_FIELDS = (
    *("model", "messages", "prompt", "input", "query", "documents", "stream", "stream_options", "n", "best_of"),
    *("max_tokens", "max_completion_tokens", "cache_salt"),
)


def _lora(text: str) -> str:
    name, _, path = text.partition("=")
    if not (limits.is_name(name) and path):
        raise ArgumentTypeError(f"must be like NAME=PATH, not {text!r}")
    return text


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise ArgumentTypeError(f"must be a number above 0 and up to 1, not {text!r}")


def _variable(text: str) -> str:
    """The error message does not repeat the text, in case it is the key itself."""
    if not re.fullmatch("[A-Z_][A-Z0-9_]*", text):
        raise ArgumentTypeError("must be the name of an environment variable, in capitals, and not the key itself")
    return text


def _name(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("must not be empty")
    return text


def _url(text: str) -> str:
    """The error message does not repeat the URL, in case it holds a password."""
    with suppress(ValueError):
        url = urlsplit(text)
        names = [name for name, _ in parse_qsl(url.query)]
        has_secret = "@" in url.netloc or re.search("key|token|secret|pass|sig|code|auth", " ".join(names).lower())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and not (has_secret or "#" in text):
            return text
    raise ArgumentTypeError("must be like http://HOST:8000, with no password or key. Put a key in REINS_UPSTREAM_KEY")


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 86_400:
            return float(text)
    raise ArgumentTypeError(f"must be a number of seconds above 0 and up to 86400, not {text!r}")


def _fields(text: str) -> str:
    try:
        fields = json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise ArgumentTypeError("must be an object of JSON's values: a table in a config file, or JSON in a flag")
    if own := next((name for name in OWN_FIELDS if name in fields), None):
        raise ArgumentTypeError(f"cannot have `{own}`, which Reins sets itself")
    return text


FLAGS: dict[str, dict[str, Any]] = {
    "model": {
        "type": _name,
        "default": DEFAULT_MODEL,
        "help": "Hugging Face id, folder, FILE.gguf or REPO:Q4_K_M (default: %(default)s)",
    },
    "revision": {"type": _name, "metavar": "REV", "help": "branch, tag or commit; a restart keeps the same commit"},
    "served_model_name": {"type": _name, "metavar": "NAME", "help": "what clients call the model"},
    "task": {"choices": TASKS, "help": "what the model is for (default: detected)"},
    "device": {"default": "auto", "help": "auto, cpu, cuda or cuda:N"},
    "dtype": {"choices": DTYPES, "default": "auto", "help": "auto keeps 16 bits where the hardware computes in them"},
    "quantize": {"choices": QUANTIZATIONS, "help": "quantize a 16-bit checkpoint as it loads"},
    "speculate": {"choices": ("auto", "off"), "default": "auto", "help": "draft tokens, and verify several in a step"},
    "logprobs_mode": {
        "type": lambda mode: mode.removesuffix("_logprobs"),  # as vLLM spells it
        "choices": ("raw", "processed"),
        "default": "raw",
        "help": "processed: after penalties, the temperature and truncation",
    },
    "lora": {"type": _lora, "action": "append", "metavar": "NAME=PATH", "help": "a peft adapter, served as NAME"},
    "max_model_len": {"type": _count, "metavar": "N", "help": "most tokens in a prompt and its output together"},
    "max_sequences": {"type": _count, "metavar": "N", "help": "most outputs generated at once"},
    "kv_cache_tokens": {
        "type": _count,
        "metavar": "N",
        "help": "size of the KV cache. Without it, a CPU keeps at most 192 MiB, or one context, of idle prefixes",
    },
    "gpu_memory_share": {"type": _share, "metavar": "0.5", "help": "its part of a GPU that other engines use too"},
    "chat_template": {"metavar": "FILE", "help": "a Jinja template, in place of the model's own"},
    "response_format": {"choices": list(FORMATS), "help": "how thinking and tool calls are read (default: detected)"},
    "upstream": {"type": _url, "metavar": "URL", "help": "forward to this server; /v1 may be left out"},
    "upstream_api": {
        "choices": ("completions", "chat"),
        "default": "completions",
        "help": "completions for vLLM, SGLang or llama.cpp (the default), or chat for any OpenAI-compatible server",
    },
    "upstream_model": {"type": _name, "metavar": "NAME", "help": "what a chat upstream calls the model"},
    "upstream_key_env": {"type": _variable, "metavar": "VARIABLE", "help": "in place of REINS_UPSTREAM_KEY"},
    "upstream_timeout": {
        "type": _seconds,
        "metavar": "SECONDS",
        "help": "longest time without output (default: 600, or REINS_STALL_SECONDS if that is more)",
    },
    "upstream_wait": {"type": _seconds, "metavar": "SECONDS", "help": "longest wait after refusals (default: 90)"},
    "upstream_rank": {"type": _count, "metavar": "N", "help": "stand by while an upstream of a lower rank is well"},
    "extra_body": {"type": _fields, "metavar": "JSON", "help": "fields to send with every call to the upstream"},
}
LOCAL_ONLY = (
    "task",
    "device",
    "dtype",
    "quantize",
    "speculate",
    "logprobs_mode",
    "lora",
    "kv_cache_tokens",
    "gpu_memory_share",
)
NOT_FOR_CHAT = ("revision", "chat_template", "response_format", "max_model_len")


def add_engine_flags(parser: ArgumentParser) -> None:
    for name, definition in FLAGS.items():
        parser.add_argument(_flag(name), **definition)


def engine_arguments(options: dict[str, Any]) -> list[str]:
    repeated = {name: options[name] or [] if name == "lora" else [options[name]] for name in FLAGS}
    return [f"{_flag(name)}={value}" for name, values in repeated.items() for value in values if value is not None]


def engine_options(options: dict[str, Any]) -> EngineOptions:
    _require_meaningful(options)
    chosen = {name: options[name] for name in FLAGS if name != "upstream_key_env" and options[name] is not None}
    chosen["loras"] = tuple(tuple(each.split("=", 1)) for each in chosen.pop("lora", ()))
    if len(dict(chosen["loras"])) < len(chosen["loras"]):
        raise ModelError("--lora gives one name to two adapters.")
    chosen.setdefault("upstream_timeout", max(EngineOptions.upstream_timeout, settings.REINS_STALL_SECONDS))
    chosen["extra_body"] = json.loads(options["extra_body"] or "null")
    if path := options["chat_template"]:
        chosen["chat_template"] = _read_template(path)
    engine = EngineOptions(
        **chosen,
        fused=settings.REINS_FUSED,
        trust_remote_code=settings.REINS_TRUST_REMOTE_CODE,
        upstream_key=_read_key(options["upstream_key_env"]),
        stall_seconds=settings.REINS_STALL_SECONDS,
    )
    if engine.upstream and engine.is_gguf:
        raise ModelError("With --upstream, --model must be the original checkpoint, for its tokenizer, and not GGUF.")
    return engine


def given_flags(options: dict[str, Any]) -> list[str]:
    return [name for name, definition in FLAGS.items() if options[name] != definition.get("default")]


def _require_meaningful(options: dict[str, Any]) -> None:
    is_chat = options["upstream_api"] == "chat"
    for name in given_flags(options):
        if options["upstream"] and name in LOCAL_ONLY + NOT_FOR_CHAT * is_chat:
            flag = "--upstream" if name in LOCAL_ONLY else "--upstream-api chat"
            raise ModelError(f"{_flag(name)} has no meaning with {flag}. Set it on the upstream.")
        if name.startswith(("upstream_", "extra_body")) and not options["upstream"]:
            raise ModelError(f"{_flag(name)} needs --upstream.")
    if options["upstream_model"] and not is_chat:
        raise ModelError("--upstream-model needs --upstream-api chat.")


def _read_key(variable: str | None) -> str:
    if variable is None:
        return settings.REINS_UPSTREAM_KEY
    if not (key := os.environ.get(variable, "").strip()):
        raise ModelError(
            f"The environment variable {variable}, which should hold the upstream's key, is not set. It must be set "
            "when Reins starts."
        )
    if not re.fullmatch("[!-~]+", key):
        raise ModelError(f"The key in {variable} has a space or a character that a header cannot hold.")
    return key


def _read_template(path: str) -> str:
    try:
        text = Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"--chat-template {path} cannot be read: {error}") from None
    if not text.strip():
        raise ModelError(f"--chat-template {path} is empty.")
    return text


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
