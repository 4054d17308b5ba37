import codecs

from inference.text.vocabulary import REPLACEMENT, Vocabulary, is_text

CONTEXT_TOKENS = 6  # enough for the start of any character, and for a token that has text

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_INVALID = "\udfff"  # It stands for bytes that form no character. Unlike U+FFFD, no valid bytes decode to it.
codecs.register_error("reins-invalid", lambda error: (_INVALID, error.end))


class Detokenizer:
    """Turns tokens into text one at a time, at a fixed cost, and never releases part of a character.

    A token of whole characters is decoded after the one before it, because some decoders drop the space that starts a
    text. Any other token is taken as bytes. The tokenizers library's DecodeStream is not used: it decodes an ever
    longer window while no character ends, and keeps back the whole characters that come before an unfinished one.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: list[int]) -> None:
        self._vocabulary, self._decode = vocabulary, vocabulary.tokenizer.decode
        self._utf8 = _Utf8Decoder("reins-invalid")
        self._before: list[int] | None = []  # the last token that had text, or None if that was taken as bytes
        self._held_invalid = 0
        if prompt and vocabulary.ordinary_text(prompt[-1]):
            self._before = prompt[-1:]
        else:
            for token in prompt[-CONTEXT_TOKENS:]:
                self._utf8.decode(self._bytes(token))
        self.starts_inside_character = self._continues_prompt = bool(self._utf8.buffer)

    def ordinary_texts(self, tokens: list[int]) -> list[str] | None:
        """What `push` would return for each token, if a table has it all. To go on from there, push the last token."""
        texts = list(map(self._vocabulary.ordinary_text, tokens))
        return texts if self._follows_text and all(texts) else None

    @property
    def _follows_text(self) -> bool:
        return self._before != [] and not (self._utf8.buffer or self._held_invalid or self._continues_prompt)

    def push(self, token: int) -> str:
        """Bytes that form no character become U+FFFD, which is released only with the next whole character."""
        if self._follows_text and (text := self._vocabulary.ordinary_text(token)):
            self._before = [token]
            return text
        text = self._utf8.decode(self._bytes(token))
        if text and self._continues_prompt:  # a character that the prompt began is output only if it is completed
            text, self._continues_prompt = text.removeprefix(_INVALID), False
        if not (whole := text.rstrip(_INVALID)):
            self._held_invalid += len(text)
            return ""
        held, self._held_invalid = self._held_invalid, len(text) - len(whole)
        return REPLACEMENT * held + whole.replace(_INVALID, REPLACEMENT)

    def _bytes(self, token: int) -> bytes:
        own, before = self._vocabulary.bytes_of(token), self._before
        if not is_text(own):
            self._before = None
            return own
        if before is None:
            text = own.decode() if self._decode([token, token]) else ""  # a special token has no text
        else:
            text = self._decode([*before, token])[len(self._decode(before)) :]
        if text or (not before and self._decode([token, token])):  # a lone space may be dropped at the start of a text
            self._before = [token]
        return text.encode()


def whole_characters(vocabulary: Vocabulary, tokens: list[int]) -> str:
    """The text of the tokens, special ones included, less the unfinished character that they end with."""
    # One unfinished character makes a byte-fallback decoder give up on the whole run of bytes that it ends.
    cut = len(tokens)
    while cut and (not is_text(own := vocabulary.bytes_of(tokens[cut - 1])) or (len(own) == 1 and cut > 1)):
        cut -= 1
    start = vocabulary.tokenizer.decode(tokens[:cut], skip_special_tokens=False)
    return start + _Utf8Decoder("replace").decode(b"".join(map(vocabulary.bytes_of, tokens[cut:])))
