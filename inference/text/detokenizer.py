from tokenizers import Tokenizer

REPLACEMENT = "\ufffd"
CONTEXT_TOKENS = 6


class Detokenizer:
    """Turns tokens into text one at a time, and never releases part of a character.

    A token is decoded after the ones before it, because some decoders drop the space that starts a text.
    The tokenizers library's DecodeStream is not used: when a token ends inside a character, it also keeps back the
    whole characters before that one, and they would be lost if the output ended there.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._restart(prompt[-CONTEXT_TOKENS:])

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        whole = text.rstrip(REPLACEMENT)
        new = whole[self._released :]
        self._released += len(new)
        if new and len(whole) == len(text):
            self._restart(self._window[self._context :])
        return new

    def _restart(self, context: list[int]) -> None:
        self._window = context
        self._context = len(context)
        self._released = len(self._tokenizer.decode(context))
