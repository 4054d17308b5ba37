import json
from collections.abc import Hashable, Iterable
from typing import Any

from tokenizers import Tokenizer

from inference.interface.card import ModelCard
from inference.interface.errors import PromptTooLongError
from inference.interface.params import SamplingParams
from inference.scheduler.sequence import Sequence
from inference.text.grammar import Constraints
from inference.text.parsers import CALL_TAGS, MarkerParser, Parser
from inference.text.processor import TextStream
from inference.text.template_parser import TemplateParser
from inference.text.vocabulary import Vocabulary


class SequenceFactory:
    """Makes a model's sequences, each with a fresh decoder, stop matcher, parser and grammar."""

    def __init__(self, tokenizer: Tokenizer, card: ModelCard, constrains: bool = True) -> None:
        self.vocabulary = Vocabulary(tokenizer)
        self._tokenizer, self._card = tokenizer, card
        self._constraints = Constraints(self.vocabulary, card) if constrains else None
        # Decoding drops special tokens, and a parser needs those that are its markers.
        known = "".join([*CALL_TAGS, *card.think_tags, json.dumps(card.response_template or "", ensure_ascii=False)])
        added = tokenizer.get_added_tokens_decoder().items()
        self.markers = {
            i: token.content for i, token in added if token.special and token.content in known.replace("\\", "")
        }

    def sequence(
        self, key: Hashable, prompt: list[int], params: SamplingParams, past: Iterable[int | str], **more: Any
    ) -> Sequence:
        """Replays the `past` pieces through them. `more` is Sequence's echo, choice, priority, owner and scope."""
        card, parser = self._card, self._parser(prompt, params)
        text = TextStream(self._tokenizer, prompt, params.stop, self.markers if parser else {})
        constraint = self._constraints.new(params) if self._constraints and params.schema is not None else None
        sequence = Sequence(
            *(key, prompt, params, text),
            max_length=card.max_length,
            end_tokens=card.end_tokens,
            parser=parser,
            constraint=constraint,
            **more,
        )
        for piece in past:
            if isinstance(piece, int):
                sequence.append(piece)
            else:
                sequence.append_text(piece, 1)
        if len(sequence.tokens) >= card.max_length:
            raise PromptTooLongError(
                f"The request holds {len(sequence.tokens)} tokens, and the engine's context is {card.max_length}."
            )
        return sequence

    def _parser(self, prompt: list[int], params: SamplingParams) -> Parser | None:
        if params.is_reply and self._card.response_template and params.schema is None:
            prefix = self._tokenizer.decode(prompt, skip_special_tokens=False)
            return TemplateParser(params, self._card.response_template, prefix)
        return MarkerParser(params, self._card.think_tags) if params.tools or params.thinking else None
