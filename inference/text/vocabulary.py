import json
import re
from functools import cache, cached_property
from typing import Any

from tokenizers import Tokenizer

REPLACEMENT = "\ufffd"  # what a decoder writes for part of a character

# Byte-level tokenizers write a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(0x100) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + at): byte for at, byte in enumerate(_HIDDEN)}


class Vocabulary:
    """Each token's own bytes, which may be part of a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._prefix = tokenizer.encode("a", add_special_tokens=False).ids  # some decoders drop a text's first space
        self._prefix_length = len(tokenizer.decode(self._prefix))
        # Each of these looks a token up in a table, which it fills on first use.
        self.bytes_of, self.latin1, self.ordinary_text = cache(self._decode), cache(self._latin1), cache(self._text)

    def _latin1(self, token: int) -> str:
        """The token's bytes as text that JSON can hold, which is their form in a Logprob."""
        return self.bytes_of(token).decode("latin-1")

    def _text(self, token: int) -> str:
        """The text of an *ordinary* token, which adds the same whole characters after any text. Otherwise nothing."""
        own = self.bytes_of(token)
        is_ordinary = self._ignores_context and is_text(own) and self.tokenizer.decode([token, token])
        return own.decode() if is_ordinary else ""

    @cached_property
    def _ignores_context(self) -> bool:
        decoder = self.tokenizer.decoder
        return decoder is None or _ignores_context(json.loads(decoder.__getstate__()))

    def _decode(self, token: int) -> bytes:
        text = self.tokenizer.decode([*self._prefix, token], skip_special_tokens=False)[self._prefix_length :]
        if REPLACEMENT in text:
            name = self.tokenizer.id_to_token(token) or ""
            if fallback := re.fullmatch("<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(fallback[1])
            if all(character in _BYTE_OF for character in name):
                return bytes(map(_BYTE_OF.__getitem__, name))
        return text.encode()


def is_text(own: bytes) -> bool:
    return own.isascii() or own.decode(errors="ignore").encode() == own


def _ignores_context(decoder: dict[str, Any]) -> bool:
    """Whether a decoder gives each token the same text wherever it stands, except at the start."""
    match decoder["type"]:
        case "Sequence":
            return all(map(_ignores_context, decoder["decoders"]))
        case "Replace":
            return len(decoder["pattern"].get("String", "")) == 1
        case "Strip":
            return not decoder["stop"]
    return decoder["type"] in ("ByteLevel", "ByteFallback", "Fuse", "Metaspace")
