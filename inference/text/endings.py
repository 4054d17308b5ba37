"""Finds, for a whole step at once, the few tokens that may end their output. The others need no text yet.

A token can complete a stop string only if it has that string's last byte. So bytes are sorted into classes, each of
which is a bit, and a token's classes are those of its bytes. It may end an output that has one of the same classes.
"""

from functools import reduce
from operator import or_

import numpy as np
from numpy import ndarray

from inference.interface.card import ModelCard
from inference.interface.params import SamplingParams
from inference.text.vocabulary import REPLACEMENT, Vocabulary

END_TOKEN = 1 << 62  # the class of the model's end tokens, which every output has
ANY_BYTE = END_TOKEN - 1
_CLASS_OF = [1 << (byte % 32 if bytes([byte]).isalpha() else 27 + byte % 35) for byte in range(256)]


class Endings:
    def __init__(self, vocabulary: Vocabulary, card: ModelCard) -> None:
        self._vocabulary = vocabulary
        # A token has every byte's class until it has been seen. The last entry stands for ids beyond the vocabulary.
        self._classes = np.full(max([card.vocabulary_size - 1, *card.end_tokens]) + 2, ANY_BYTE, np.int64)
        self._classes[card.end_tokens] |= END_TOKEN
        self._seen = set(card.end_tokens)

    def classify(self, tokens: ndarray) -> ndarray:
        return self._classes.take(tokens, mode="clip")

    def learn(self, tokens: list[int]) -> None:
        """Narrows the classes of those that are ordinary. Doing so for a whole vocabulary would delay the start."""
        for token in tokens:
            if token not in self._seen and token < len(self._classes) - 1:
                self._seen.add(token)
                if text := self._vocabulary.ordinary_text(token):
                    self._classes[token] = reduce(or_, map(_CLASS_OF.__getitem__, text.encode()))

    def classes_that_end(self, params: SamplingParams) -> int:
        self.learn(params.stop_token_ids)
        classes = END_TOKEN
        if params.stop_token_ids:
            classes |= int(np.bitwise_or.reduce(self.classify(np.array(params.stop_token_ids))))
        for stop in params.stop:
            # U+FFFD may stand for bytes that form no character, and then it comes out with whatever token follows.
            is_plain = stop and not stop.endswith(REPLACEMENT)
            classes |= _CLASS_OF[stop[-1].encode(errors="surrogatepass")[-1]] if is_plain else ANY_BYTE
        return classes
