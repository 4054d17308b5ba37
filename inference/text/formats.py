"""How each family of models marks its thinking and its tool calls. `--response-format` takes these names."""

from dataclasses import dataclass

from inference.interface.card import THINK_TAGS, ModelCard, thinking_tags_in
from inference.text import call_readers


@dataclass(frozen=True)
class CallSyntax:
    name: str  # `call_grammars` has a rule for each
    opener: str
    closer: str | None  # Without a closer, the call ends where its JSON does.
    read: call_readers.Reader


HERMES = CallSyntax("hermes", "<tool_call>", "</tool_call>", call_readers.read_json)
BARE = CallSyntax("bare", "", None, call_readers.read_json)  # JSON that starts a reply. Every format allows it
HARMONY = CallSyntax("harmony", "to=functions.", None, call_readers.read_harmony)


@dataclass(frozen=True)
class ReplyFormat:
    syntaxes: tuple[CallSyntax, ...] = (HERMES,)
    think_tags: tuple[str, str] = THINK_TAGS
    skipped: tuple[str, ...] = ()  # markers that stand around calls, and say nothing
    inner_markers: tuple[str, ...] = ()
    answer_prefix: str = ""  # what must come between the prompt and an answer that a schema constrains
    turn_ends: tuple[str, ...] = ()  # tokens that end a reply, although a model's configuration may leave some out

    @property
    def markers(self) -> list[str]:
        ends = (marker for syntax in self.syntaxes for marker in (syntax.opener, syntax.closer) if marker)
        return [*ends, *self.think_tags, *self.skipped, *self.inner_markers]


FORMATS = {
    "hermes": ReplyFormat(),
    "llama": ReplyFormat(skipped=("<|python_tag|>",)),
    "qwen3_coder": ReplyFormat(
        (
            CallSyntax("qwen", "<tool_call>", "</tool_call>", call_readers.read_qwen),
            CallSyntax("qwen_function", "<function=", "</function>", call_readers.read_qwen_function),
        ),
        skipped=("</tool_call>",),
    ),
    "glm": ReplyFormat(
        (CallSyntax("glm", "<tool_call>", "</tool_call>", call_readers.read_glm),),
        inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "mistral": ReplyFormat(
        (CallSyntax("mistral", "[TOOL_CALLS]", None, call_readers.read_mistral), HERMES),
        think_tags=("[THINK]", "[/THINK]"),
        inner_markers=("[ARGS]", "[CALL_ID]"),
    ),
    "deepseek": ReplyFormat(
        (
            CallSyntax("deepseek", "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", call_readers.read_deepseek),
            CallSyntax("dsml", "<｜DSML｜invoke", "</｜DSML｜invoke>", call_readers.read_dsml),
            CallSyntax("dsml_spaced", "<｜DSML｜ invoke", "</｜DSML｜ invoke>", call_readers.read_dsml),
            HERMES,
        ),
        skipped=(
            *("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
            *(f"<{end}｜DSML｜{name}>" for name in ("function_calls", "tool_calls", " calls") for end in ("", "/")),
        ),
        inner_markers=("<｜tool▁sep｜>",),
    ),
    "harmony": ReplyFormat(
        (HARMONY, HERMES),
        inner_markers=tuple(f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call")),
        answer_prefix="<|channel|>final<|message|>",
        turn_ends=("<|return|>", "<|call|>"),
    ),
    "gemma4": ReplyFormat(
        (CallSyntax("gemma", "<|tool_call>", "<tool_call|>", call_readers.read_gemma),),
        think_tags=("<|channel>thought", "<channel|>"),
        inner_markers=(call_readers.GEMMA_QUOTE,),
        turn_ends=("<turn|>", "<|tool_response>"),
    ),
}


def format_of(card: ModelCard) -> ReplyFormat:
    return FORMATS[card.response_format or "hermes"]


def thinks(card: ModelCard) -> bool:
    """Whether its chat template has a place for thinking. Many other models have the tags among their tokens too."""
    return card.response_format == "harmony" or think_tags_of(card)[1] in (card.chat_template or "")


def think_tags_of(card: ModelCard) -> tuple[str, str]:
    return thinking_tags_in(card.response_template) or format_of(card).think_tags
