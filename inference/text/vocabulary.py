import re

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
        self._known: dict[int, bytes] = {}

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._decode(token)
        return self._known[token]

    def latin1(self, token: int) -> str:
        """The token's bytes as text that JSON can hold, which is their form in a Logprob."""
        return self.bytes_of(token).decode("latin-1")

    def _decode(self, token: int) -> bytes:
        text = self.tokenizer.decode([*self._prefix, token], skip_special_tokens=False)[self._prefix_length :]
        if REPLACEMENT in text:
            name = self.tokenizer.id_to_token(token) or ""
            if fallback := re.fullmatch("<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(fallback[1])
            if all(character in _BYTE_OF for character in name):
                return bytes(map(_BYTE_OF.__getitem__, name))
        return text.encode()
