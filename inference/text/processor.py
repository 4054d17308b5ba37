"""Turns a choice's tokens into output: it decodes them, matches stop strings, parses replies and follows a grammar."""

import json

from tokenizers import Tokenizer

from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError
from inference.interface.output import EngineOutput, Logprob, Marks
from inference.interface.params import SamplingParams
from inference.text.grammar import Grammar, GrammarCompiler
from inference.text.parsers import CALL_TAGS, MarkerParser, Parser, start_of_partial_match
from inference.text.template_parser import TemplateParser
from inference.text.vocabulary import REPLACEMENT, Vocabulary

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


class OutputProcessor:
    """The output of one choice. It starts by replaying the stored pieces, so a resumed choice goes on exactly."""

    def __init__(self, request: EngineRequest, choice: OpenChoice, factory: "ProcessorFactory") -> None:
        params, card = request.params, factory.card
        self.request, self.choice, self.params = request, choice, params
        prompt_index, self.ordinal = divmod(choice.index, params.n)  # `ordinal` counts among its prompt's choices
        self.prompt = request.prompts[prompt_index]
        self.echo = params.echoes[prompt_index] if params.echoes else ""
        self.max_tokens = card.max_length - len(self.prompt)
        if params.max_tokens is not None:
            self.max_tokens = min(self.max_tokens, max(1, params.max_tokens))  # an echo alone also takes a step
        ignores_eos = params.ignore_eos and params.schema is None
        self.end_tokens = frozenset([*(() if ignores_eos else card.end_tokens), *params.stop_token_ids])
        self.parser = factory.parser(self.prompt, params)
        self.grammar = factory.grammar(request)
        self.markers = factory.markers if self.parser else {}
        self._detokenizer = Detokenizer(factory.tokenizer, self.prompt)
        self._held = ""  # it may be the start of a stop string

        self.pieces = self.token_count = 0
        self.finish_reason: str | None = None
        # The backend sets these two, and they go out with the next piece.
        self.logprobs: list[Logprob] = []
        self.cached_tokens: int | None = None
        for piece in choice.pieces:
            if isinstance(piece, int):
                self.append(piece)
            else:
                self.append_text(piece, 0)
        if (length := len(self.prompt) + self.token_count) >= card.max_length:  # admitted for a longer context
            message = f"The request holds {length} tokens, and the engine's context is {card.max_length}."
            raise SequenceError("context_length_exceeded", message)
        self.token_count = choice.token_count

    def append(self, token: int) -> EngineOutput:
        if self.params.max_tokens == 0:
            del self.logprobs[len(self.prompt) :]
            return self.append_text("", 0, "length")
        self.token_count += 1
        reason = "length" if self.token_count >= self.max_tokens else None
        if token in self.end_tokens:
            if not self.params.echoes:  # evaluation harnesses, which echo, expect a logprob for the end token
                self.logprobs.clear()
            return self._output(token, "", "stop")
        if self.grammar and self.grammar.accept(token):
            reason = "stop"
        return self._output(token, self._detokenizer.push(token) + self.markers.get(token, ""), reason)

    def append_text(self, text: str, tokens: int, finish_reason: str | None = None) -> EngineOutput:
        """Adds the text of this many tokens, whose ids are not known."""
        self.token_count += tokens
        return self._output(text, text, finish_reason)

    def _output(self, token: int | str, text: str, reason: str | None) -> EngineOutput:
        stop_string = None
        if self.params.stop:
            text, stop_string = self._match_stop_strings(self._held + text, is_last=bool(reason))
            reason = "stop" if stop_string else reason
        marks: Marks = {}
        held, held_part = self._held, "content"
        if self.parser:
            text, marks, reason = self.parser.read(text, reason)
            held, held_part = "" if reason else self.parser.held + held, self.parser.part
        if self.logprobs:
            marks["logprobs"], self.logprobs = self.logprobs, []
        if self.params.return_token_ids and isinstance(token, int):
            marks["token_ids"] = [token]
        self.pieces += 1
        self.finish_reason = reason
        return EngineOutput(
            self.request.key,
            self.choice.index,
            self.pieces - 1,
            [token],
            [self.echo + text if self.pieces == 1 else text],
            [marks or None],
            self.token_count,
            reason,
            stop_string,
            held,
            held_part,
            self.cached_tokens or 0,
        )

    def _match_stop_strings(self, text: str, is_last: bool) -> tuple[str, str | None]:
        """Returns the text that is safe to send, and the earliest stop string in it. No part of one is ever sent."""
        self._held = ""
        if matches := [(at, stop) for stop in self.params.stop if (at := text.find(stop)) >= 0]:
            at, stop = min(matches)
            return text[:at], stop
        safe = len(text) if is_last else min(start_of_partial_match(text, stop) for stop in self.params.stop)
        self._held = text[safe:]
        return text[:safe], None


class ProcessorFactory:
    """Makes a model's output processors, and holds what they share."""

    def __init__(self, tokenizer: Tokenizer, card: ModelCard, follows_grammars: bool = True) -> None:
        self.tokenizer, self.card = tokenizer, card
        self.vocabulary = Vocabulary(tokenizer)
        self._compiler = GrammarCompiler(self.vocabulary, card) if follows_grammars else None
        # Decoding drops special tokens, so those that a parser looks for are put back.
        known = "".join([*CALL_TAGS, *card.think_tags, json.dumps(card.response_template or "", ensure_ascii=False)])
        added = tokenizer.get_added_tokens_decoder().items()
        self.markers = {
            i: token.content for i, token in added if token.special and token.content in known.replace("\\", "")
        }

    def create(self, request: EngineRequest) -> list[OutputProcessor]:
        """One for each open choice. Raises SequenceError if the request cannot be served."""
        return [OutputProcessor(request, choice, self) for choice in request.choices]

    def grammar(self, request: EngineRequest) -> Grammar | None:
        return self._compiler.start(request) if self._compiler and request.params.schema is not None else None

    def parser(self, prompt: list[int], params: SamplingParams) -> Parser | None:
        if params.is_reply and self.card.response_template and params.schema is None:
            prefix = self.tokenizer.decode(prompt, skip_special_tokens=False)
            return TemplateParser(params, self.card.response_template, prefix)
        return MarkerParser(params, self.card.think_tags) if params.tools or params.thinking else None
