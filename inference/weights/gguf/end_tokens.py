"""The tokens that end an output. A file often names only one of them, so llama.cpp also knows them by their text."""

from typing import Any

from gguf import TokenType

_NAMED = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_MARKERS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "</s>", "<|eot|>"),
    *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<end_of_utterance>", "<|ifm|im_end|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    # Code models end a completion with their padding, or by starting another repository or file.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>", "<|plamo:file_separator|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
}


def end_tokens(fields: dict[str, Any]) -> list[int]:
    """The ids of the tokens that end an output. `fields` has the keys under `tokenizer.ggml`."""
    named = [fields[key] for name in _NAMED if (key := f"{name}_token_id") in fields]
    return list(dict.fromkeys([*named, *end_markers(fields).values()]))


def end_markers(fields: dict[str, Any]) -> dict[str, int]:
    """The end tokens that are known by their text, whichever type the file gives them."""
    tokens = fields["tokens"]
    found = {token: number for number, token in enumerate(tokens) if token in _MARKERS}
    if found.keys() & {"<|call|>", "<|calls|>"} and found.keys() & {"<|return|>", "<|flush|>"}:
        found.pop("<|end|>", None)  # in Harmony it ends one of a turn's messages
    kinds = (kind for token, kind in zip(tokens, fields["token_type"], strict=True) if token in ("<s>", "</s>"))
    if TokenType.CONTROL not in kinds:
        found.pop("</s>", None)  # in Qwen's and Gemma's vocabularies it is the HTML tag
    return found
