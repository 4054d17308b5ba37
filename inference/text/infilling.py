"""Filling in the middle: a code model is given the texts before and after a gap, between tokens of its own."""

from typing import NamedTuple

from tokenizers import Tokenizer

# The tokens before the prefix, before the suffix, and before the text that the model writes.
MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Granite 4, Qwen and CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite Code
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
# After the middle, a model may go on to what came next in its training: padding, or another file.
_ENDS = (
    *("<|fim_pad|>", "<fim_pad>", "<|endoftext|>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|filename|>", "<|repo_name|>", "<|reponame|>"),
)


class Infilling(NamedTuple):
    markers: tuple[str, str, str]
    ends: dict[str, int]  # the tokens that end the middle, besides the model's own, with their ids

    def text(self, prefix: str, suffix: str) -> str:
        before, between, after = self.markers
        return f"{before}{prefix}{between}{suffix}{after}"


def infilling_of(tokenizer: Tokenizer, vocabulary_size: int) -> Infilling | None:
    """None unless the model has the tokens."""
    added = {token.content: at for at, token in tokenizer.get_added_tokens_decoder().items() if at < vocabulary_size}
    for markers in MARKERS:
        if added.keys() >= set(markers):
            return Infilling(markers, {name: added[name] for name in (*markers, *_ENDS) if name in added})
    return None
