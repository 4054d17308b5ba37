"""Turns a choice's tokens into output: it decodes them, matches stop strings, parses replies and follows a grammar."""

import json
import logging
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, wraps
from typing import ParamSpec, TypeVar

from numpy import frombuffer, ndarray
from tokenizers import Tokenizer

from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError
from inference.interface.output import Check, EngineOutput, Logprob, Marks, Ranking
from inference.interface.params import ANSWER, SamplingParams
from inference.text.detokenizer import Detokenizer, whole_characters
from inference.text.formats import HARMONY, format_of, think_tags_of
from inference.text.grammar import CallGrammar, Grammar, GrammarCompiler
from inference.text.harmony import HarmonyParser
from inference.text.logprobs import as_logprobs, as_rankings, by_id
from inference.text.parsers import MarkerParser, Parser
from inference.text.stops import StopMatcher
from inference.text.template_parser import TemplateParser
from inference.text.vocabulary import Vocabulary

FLOAT32_BYTES = 4

P = ParamSpec("P")
R = TypeVar("R")

log = logging.getLogger(__name__)


def fails_alone(function: Callable[P, R]) -> Callable[P, R]:
    """Turns whatever goes wrong with one choice into a SequenceError, which ends only that choice's request."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except (SequenceError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is not an Exception
            name, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip()
            log.error("%s while processing an output:\n%s", name, frames)  # the error's text may quote the output
            message = f"The engine could not process this request's output ({name}). Its log says where."
            raise SequenceError("engine_error", message) from error

    return guarded


class OutputProcessor:
    """The output of one choice. It first replays the stored pieces, so a resumed choice goes on exactly.

    Thousands of choices can be waiting, so whatever takes time or memory is made when it is first used.
    """

    def __init__(self, request: EngineRequest, choice: OpenChoice, factory: "ProcessorFactory") -> None:
        params, card = request.params, factory.card
        self.request, self.choice, self.params, self._factory = request, choice, params, factory
        prompt_index, self.ordinal = divmod(choice.index, params.n)  # `ordinal` counts among its prompt's choices
        self.prompt, self.seed = request.prompts[prompt_index], params.seed + prompt_index * params.seed_step
        self.echo = params.echoes[prompt_index] if params.echoes else ""
        self.max_tokens = card.max_length - len(self.prompt)
        if len(choice.pieces) >= self.max_tokens:  # it may have been admitted for a longer context
            _require_room(len(self.prompt) + sum(isinstance(piece, int) for piece in choice.pieces), card)
        if params.max_tokens is not None:
            self.max_tokens = min(self.max_tokens, max(1, params.max_tokens))  # an echo alone also takes a step

        self.pieces, self.token_count = len(choice.pieces), choice.token_count
        self._unreplayed = self.pieces
        ends_with_a_call = params.tools and not params.parallel_tool_calls
        self._needs_each_token = bool(params.has_grammar or params.checked_schemas or ends_with_a_call)
        self._answer: list[str] = []  # the content so far, if it is to be checked
        self.finish_reason: str | None = None
        # The backend sets these two, and they go out with the next piece.
        self.logprobs: list[Logprob] = []
        self.cached_tokens: int | None = None

        # The choices of one prompt would all have the same rankings, so only the first has them.
        ranked = None if self.ordinal else params.prompt_logprobs
        echoed = params.top_logprobs if params.echoes else None
        self.ranks_prompt, self._echoes_logprobs = ranked is not None, echoed is not None
        # How many of the likeliest tokens it needs at each position of the prompt, or None if that is not scored.
        self.prompt_top = max(ranked or 0, echoed or 0) if self.ranks_prompt or self._echoes_logprobs else None
        self.scored = 0  # of those positions
        self._rankings: list[Ranking] = []

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        ignores_eos = self.params.ignore_eos and not self.params.is_constrained
        return frozenset([*(() if ignores_eos else self._factory.card.end_tokens), *self.params.stop_token_ids])

    @cached_property
    def parser(self) -> Parser | None:
        return self._factory.parser(self.prompt, self.params)

    @cached_property
    def grammar(self) -> Grammar | CallGrammar | None:
        return self._factory.grammar(self.request)

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        return Detokenizer(self._factory.vocabulary, self.prompt)

    @cached_property
    def _stops(self) -> StopMatcher | None:
        return StopMatcher(self.params.stop) if self.params.stop else None

    @fails_alone
    def is_ready(self) -> bool:
        """Whether the next token can be sampled and appended with no wait."""
        return not self._unreplayed and (self.grammar is None or self.grammar.is_ready)

    @fails_alone
    def prepare(self, most_pieces: int) -> int:
        """Replays up to this many stored pieces. Returns how many it replayed."""
        return self._replay(min(most_pieces, self._unreplayed))

    @property
    def tokens_until_due(self) -> int:
        """After this many more tokens, the output may end, or the next token may depend on the text.

        It leaves out end tokens and stop strings, which `Endings` foresees.
        """
        return 1 if self._needs_each_token else self.max_tokens - self.token_count

    @fails_alone
    def extend(self, tokens: list[int], scores: bytes = b"") -> EngineOutput:
        """Appends the tokens, up to one that ends the output. `scores` has a row for each, as in EngineOutput."""
        if scores and self._echoes_logprobs and not self.pieces:
            self._add_echoed([])
        output = self._append_ordinary(tokens) or self._append_ordinary(tokens[:-1]) or self.append(tokens[0])
        for token in tokens[len(output.tokens) :]:
            if not self.finish_reason:
                output.extend(self.append(token))
        if scores:
            last, row_bytes = output.tokens[-1], len(scores) // len(tokens)
            is_unscored = isinstance(last, str) or (last in self.end_tokens and not self._sends_end_logprob)
            if is_unscored and isinstance(last, int):
                [own] = frombuffer(scores, "float32", 1, (len(output.tokens) - 1) * row_bytes).tolist()
                output.marks[-1] = (output.marks[-1] or {}) | {"end_logprob": own}
            output.scores = scores[: (len(output.tokens) - is_unscored) * row_bytes]
            output.score_width, output.scores_by_id = row_bytes // FLOAT32_BYTES, self.params.return_tokens_as_token_ids
        return output

    def add_prompt_scores(self, scores: ndarray, ranks: list[int]) -> None:
        """Takes a row, as in EngineOutput, for each next position. With `ranks_prompt`, each also has a rank."""
        params, tokens = self.params, self.prompt[self.scored + 1 : self.scored + 1 + len(scores)]
        if self._echoes_logprobs:
            self._add_echoed(as_logprobs(tokens, scores[:, : 1 + 2 * (params.top_logprobs or 0)], self._spelling))
        if self.ranks_prompt:
            own = scores[:, : 1 + 2 * (params.prompt_logprobs or 0)]
            self._rankings += as_rankings(tokens, own, ranks, self._factory.vocabulary.latin1)
        self.scored += len(scores)

    def forget_prompt_scores(self, start: int) -> None:
        self.scored = min(self.scored, start)
        del self.logprobs[start + 1 :], self._rankings[start:]

    def _add_echoed(self, logprobs: list[Logprob]) -> None:
        if not self.logprobs:  # nothing predicts the first token
            self.logprobs.append((self._spelling(self.prompt[0]), None, []))
        self.logprobs += logprobs

    @property
    def _spelling(self) -> Callable[[int], str]:
        return by_id if self.params.return_tokens_as_token_ids else self._factory.vocabulary.latin1

    @property
    def _sends_end_logprob(self) -> bool:
        """OpenAI sends none. Evaluation harnesses, which echo, and trainers, which read token ids, expect one."""
        return bool(self.params.echoes) or self.params.return_token_ids or self.params.return_tokens_as_token_ids

    @fails_alone
    def append(self, token: int) -> EngineOutput:
        if self._unreplayed:
            self._replay(self._unreplayed)
        if self.params.max_tokens == 0:
            del self.logprobs[len(self.prompt) :]
            return self.append_text("", 0, "length")
        self.token_count += 1
        reason = "length" if self.token_count >= self.max_tokens else None
        if token in self.end_tokens:
            unsent = self.logprobs.pop() if self.logprobs and not self._sends_end_logprob else None
            ending = self._text_of(token) if self.params.include_stop_str_in_output else ""
            output = self._output(token, "", "stop", ending=ending)
            if unsent:
                output.marks[0] = (output.marks[0] or {}) | {"end_logprob": unsent[1]}
            return output
        if self.grammar and self.grammar.accept(token):
            reason = "stop"
        if self.echo and not self.pieces and self._detokenizer.starts_inside_character:
            self.echo = whole_characters(self._factory.vocabulary, self.prompt)  # the output has the last character
        return self._output(token, self._decode(token), reason)

    @fails_alone
    def append_text(self, text: str, tokens: int, finish_reason: str | None = None) -> EngineOutput:
        """Adds the text of this many tokens, whose ids are not known."""
        self._replay(self._unreplayed)
        self.token_count += tokens
        return self._output(text, text, finish_reason, tokens)

    def _append_ordinary(self, tokens: list[int]) -> EngineOutput | None:
        """Does at once what `append` would do for each token, if they only add text. Otherwise it changes nothing."""
        count = len(tokens)
        if not 0 < count < self.tokens_until_due or not self.pieces or self._unreplayed:
            return None
        texts, parser, stops = self._detokenizer.ordinary_texts(tokens), self.parser, self._stops
        if not texts or not self.end_tokens.isdisjoint(tokens) or (stops and not stops.ignores("".join(texts))):
            return None
        if parser and (texts := parser.read_unmarked(texts)) is None:
            return None
        self._detokenizer.push(tokens[-1])
        held, part = (parser.held, parser.part) if parser else ("", "content")
        marks: list[Marks | None] = [None] * count
        if part != "content":
            texts, marks = [""] * count, [{part: text} if text else None for text in texts]
        if self.params.return_token_ids:
            marks = [(own or {}) | {"token_ids": [token]} for own, token in zip(marks, tokens, strict=True)]
        self.pieces, self.token_count = self.pieces + count, self.token_count + count
        return EngineOutput(
            self.request.key,
            self.choice.index,
            self.pieces - count,
            list(tokens),
            texts,
            marks,
            self.token_count,
            held=held,
            held_part=part,
            cached_tokens=self.cached_tokens or 0,
            reasoning_tokens=count if part == "reasoning" else 0,
        )

    def _replay(self, count: int) -> int:
        start = len(self.choice.pieces) - self._unreplayed
        for piece in self.choice.pieces[start : start + count]:
            if isinstance(piece, int) and self.grammar:
                self.grammar.accept(piece)
            text = self._decode(piece) if isinstance(piece, int) else piece
            if self._stops:
                text, _ = self._stops.push(text, False, self._unwritten(piece))
            self._parse(text, None)
        self._unreplayed -= count
        return count

    def _decode(self, token: int) -> str:
        text = self._text_of(token)
        return text + self._factory.markers.get(token, "") if self.parser and self.params.skip_special_tokens else text

    def _text_of(self, token: int) -> str:
        text = self._detokenizer.push(token)
        return text if self.params.skip_special_tokens else text + self._factory.special_tokens.get(token, "")

    def _unwritten(self, piece: int | str) -> str:
        """The name of a special token that adds no text, and that does not itself end the output."""
        if isinstance(piece, str) or piece in self.end_tokens or (self.parser and piece in self._factory.markers):
            return ""
        return self._factory.special_tokens.get(piece, "") if self.params.skip_special_tokens else ""

    def _parse(self, text: str, reason: str | None) -> tuple[str, Marks, str | None]:
        marks: Marks = {}
        if self.parser:
            text, marks, reason = self.parser.read(text, reason)
            if isinstance(self.grammar, CallGrammar):
                self.grammar.follow(self.parser.open_call, self._stops.held if self._stops else "")
        if ANSWER in self.params.checked_schemas:
            self._answer.append(text)
        return text, marks, reason

    def _checks(self, marks: Marks, reason: str | None, may_be_cut: bool) -> list[Check]:
        """What the piece completes that no grammar has been able to hold to all of its schema."""
        schemas, allowed, checks = self.params.checked_schemas, self.params.call_schemas, []
        for call in marks.get("calls", ()):
            name = call["name"]
            if allowed is not None and name not in allowed:
                raise SequenceError("schema_mismatch", f"The model called a tool that it may not call: {name[:128]}")
            if name != ANSWER and name in schemas:
                checks.append(Check(schemas[name], call["arguments"], False, self.request.owner))
        if reason == "stop" and ANSWER in schemas:
            checks.append(Check(schemas[ANSWER], "".join(self._answer), may_be_cut, self.request.owner))
        return checks

    def _output(
        self, token: int | str, text: str, reason: str | None, count: int = 1, ending: str = ""
    ) -> EngineOutput:
        """`ending` is the text of an end token. No parser reads it, or it could spoil a tool call that it follows."""
        stop_string, held, held_part = None, "", "content"
        if self._stops:
            text, stop_string = self._stops.push(text, bool(reason), self._unwritten(token))
            reason, held = "stop" if stop_string else reason, self._stops.held
        was_thinking = self.parser is not None and self.parser.part == "reasoning"
        text, marks, reason = self._parse(text, reason)
        if self.parser:
            held, held_part = "" if reason else self.parser.held + held, self.parser.part
        if self.params.include_stop_str_in_output and (ending := stop_string or ending):
            if held_part == "reasoning":
                marks["reasoning"] = marks.get("reasoning", "") + ending
            elif reason != "tool_calls":
                text += ending
        if self.ranks_prompt and not self.pieces:
            marks["prompt_logprobs"], self._rankings = [[], *self._rankings], []
        if stop_string and self.params.is_reply:
            marks["stop"] = stop_string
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
            reasoning_tokens=count if was_thinking or held_part == "reasoning" else 0,
            checks=self._checks(marks, reason, bool(stop_string) or token in self.params.stop_token_ids),
        )


def _require_room(length: int, card: ModelCard) -> None:
    if length >= card.max_length:
        message = f"The request holds {length} tokens, and the engine's context is {card.max_length}."
        raise SequenceError("context_length_exceeded", message)


class ProcessorFactory:
    """Makes a model's output processors, and holds what they share."""

    def __init__(self, tokenizer: Tokenizer, card: ModelCard, follows_grammars: bool = True) -> None:
        self.tokenizer, self.card = tokenizer, card
        self.vocabulary = Vocabulary(tokenizer)
        self._compiler = GrammarCompiler(self.vocabulary, card) if follows_grammars else None
        # Decoding drops special tokens, so those that a parser looks for are put back.
        self._format = replace(format_of(card), think_tags=think_tags_of(card))
        known = "".join([*self._format.markers, json.dumps(card.response_template or "", ensure_ascii=False)])
        added = tokenizer.get_added_tokens_decoder().items()
        self.special_tokens = {i: token.content for i, token in added if token.special}
        self.markers = {i: text for i, text in self.special_tokens.items() if text in known.replace("\\", "")}

    @fails_alone
    def create(self, request: EngineRequest) -> list[OutputProcessor]:
        """One for each open choice. Raises SequenceError if the request cannot be served."""
        return [OutputProcessor(request, choice, self) for choice in request.choices]

    def warm_up(self) -> None:
        if self._compiler:
            self._compiler.warm_up()

    def grammar(self, request: EngineRequest) -> Grammar | CallGrammar | None:
        return self._compiler.start(request) if self._compiler and request.params.has_grammar else None

    def parser(self, prompt: list[int], params: SamplingParams) -> Parser | None:
        if params.is_reply and not params.is_constrained:
            # Only our own parsers can tell a grammar where a call opens.
            if self.card.response_template and not (params.has_grammar and self.card.response_format):
                prefix = self.tokenizer.decode(prompt, skip_special_tokens=False)
                return TemplateParser(params, self.card.response_template, prefix)
            if HARMONY in self._format.syntaxes:
                return HarmonyParser(params, self._format)
        return MarkerParser(params, self._format) if params.tools or params.thinking else None
