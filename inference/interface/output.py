"""What comes out of an engine."""

import time
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, Literal, NamedTuple

# What a piece has besides its content, as JSON. It can have any of these keys:
#   reasoning   text
#   calls       the tool calls that it completes, as {"index", "name", "arguments"}, with "origin" if the tool has one.
#               A chat upstream adds its own "id", and "extra" for the fields that Reins does not read.
#               Even if empty, it ends call_text
#   call_text   the text of a call that is not complete yet, which is never sent to a client
#   logprobs    a Logprob for each of its tokens, after those of an echoed prompt
#   end_logprob       that of an end token, if the caller is not sent it. Only the export of rollouts reads it
#   prompt_logprobs   a Ranking for each token of the prompt, on the first piece of that prompt's first choice
#   token_ids   if the request asked for them
#   version     the name of the weights that make the tokens from this one on, and its position among them
#   stop        the stop string that ended an assistant's turn
#   refusal     text with which a chat upstream declines to answer
#   extra       what Reins does not read of a chat upstream's chunk, under "message", "choice" and "reply"
Marks = dict[str, Any]

# A token's bytes as Latin-1 text, its log probability, and the likeliest tokens as pairs of the same.
# With `return_tokens_as_token_ids`, BY_ID and the token's id stand in place of its bytes.
Logprob = tuple[str, float | None, list[tuple[str, float]]]
BY_ID = "token_id:"

# The id, Latin-1 text, logprob and rank of a prompt's token, and then of the likeliest others. The first has none.
Ranking = list[tuple[int, str, float, int]]

Gaps = list[tuple[float, int]]  # times between two tokens of a choice, in seconds, each with how often it occurred


class Check(NamedTuple):
    """JSON that must match a schema before the piece that completes it is stored."""

    schema: dict[str, Any]
    text: str
    may_be_cut: bool  # a stop string or token ended it
    owner: int | None


@dataclass(slots=True)
class EngineOutput:
    """Consecutive new pieces of one choice, and the choice's state after them.

    A piece is one token, except that an upstream without token ids gives a piece of text for any number of tokens,
    and that an echo or a finish reason can come as an empty piece.
    """

    key: str
    index: int  # of the choice
    position: int  # how many pieces the choice had before these
    tokens: list[int | str]  # for each piece, its token id or else its raw text. A later attempt replays them
    texts: list[str]  # for each piece, the content that it released
    marks: list[Marks | None]  # for each piece
    token_count: int  # all that the choice has generated, in every attempt
    finish_reason: str | None = None
    stop_string: str | None = None  # the one that ended the choice
    held: str = ""  # text that is kept back, because it may be the start of a stop string or of a marker
    held_part: str = "content"  # or the key of the mark that the held text belongs to
    cached_tokens: int = 0  # how much of the prompt was found in the cache
    is_estimate: bool = False  # `token_count` is a guess
    reasoning_tokens: int = 0  # of these pieces
    accepted_drafts: int = 0  # draft tokens that proved right while these pieces were generated
    rejected_drafts: int = 0
    # What a chat upstream has billed for this choice. With it, `cached_tokens` too is for this choice alone.
    prompt_tokens: int | None = None
    hides_cached: bool = False  # other callers' prompts may have filled the cache, so only operators see that count
    vectors: list[bytes] = field(default_factory=list)  # for each piece of an embedding or a rerank, as float32
    # Logprobs that are not in `marks` yet, as a row of float32 for each of the first pieces. A row has the token's own
    # logprob, and then an id and a logprob for each of the likeliest tokens.
    scores: bytes = b""
    score_width: int = 0
    scores_by_id: bool = False  # as `return_tokens_as_token_ids`
    checks: list[Check] = field(default_factory=list)  # The backend runs them before it returns the output.
    omitted_fields: tuple[str, ...] = ()  # those of the caller that a chat upstream refuses, with its first piece
    has_versions: bool = False  # whether any of its marks may have a `version`
    at: float = field(default_factory=time.monotonic, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickling the values alone is several times quicker than pickling each with its name."""
        return EngineOutput, _values_of(self)

    def extend(self, later: "EngineOutput") -> None:
        """Merges the choice's next output into this one."""
        self.tokens += later.tokens
        self.texts += later.texts
        self.marks += later.marks
        self.vectors += later.vectors
        self.scores += later.scores
        self.checks += later.checks
        self.has_versions |= later.has_versions
        self.prompt_tokens, self.hides_cached = later.prompt_tokens, later.hides_cached
        self.reasoning_tokens += later.reasoning_tokens
        self.accepted_drafts += later.accepted_drafts
        self.rejected_drafts += later.rejected_drafts
        self.token_count, self.is_estimate = later.token_count, later.is_estimate
        self.finish_reason, self.stop_string = later.finish_reason, later.stop_string
        self.held, self.held_part = later.held, later.held_part
        self.cached_tokens, self.at = later.cached_tokens, later.at


_values_of = attrgetter(*(each.name for each in fields(EngineOutput)))


@dataclass(frozen=True)
class EngineFailure:
    """The engine has dropped a request, with all of its choices.

    final       Another attempt would fail too. `code` and `message` are for the caller.
    suspect     Another attempt may work, but the request may be the cause. `message` continues "The engine …".
    blameless   Another attempt may work, and the request cannot be the cause. `message` is a sentence.
    declined    This engine's upstream will not answer it, and another's may. If there is no other, it is final.
    """

    key: str
    kind: Literal["final", "suspect", "blameless", "declined"]
    message: str
    code: str = ""
    retry_after: float = 0  # for this many seconds, only other engines should claim the request
    is_unbilled: bool = False  # the request has no output, and no upstream can have billed for it


class StepResult(NamedTuple):
    outputs: list[EngineOutput]
    failures: list[EngineFailure]

    def extend(self, later: "StepResult") -> None:
        self.outputs.extend(later.outputs)
        self.failures.extend(later.failures)
