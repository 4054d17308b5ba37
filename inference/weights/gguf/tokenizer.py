"""Builds the tokenizer that a GGUF file describes.

The file has the vocabulary, but only a name for the way that text is split before merging. A wrong split still gives
valid tokens, and worse answers, so a name that is not known here is refused.
"""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from inference.interface.errors import ModelError

SPACE = "\u2581"  # how SentencePiece writes one
USE_ORIGINAL = "Serve the original checkpoint with --quantize, or run this file on llama.cpp and pass --upstream"
# Control tokens that end a turn or a text. A file often names only one of its model's end tokens.
END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "</s>")

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges give
    adds_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # the text is first normalized to NFC


SPLITTINGS = {
    "gpt-2": Splitting((_GPT2,)),
    "smollm": Splitting((r"\p{N}", _GPT2)),
    "smaug-bpe": Splitting((_LLAMA3,), whole_words=True),  # SmolLM3's
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), Splitting((_LLAMA3,), whole_words=True, adds_bos=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting((_QWEN2,), composes=True)),
    "tekken": Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
}


def read_tokenizer(metadata: dict[str, Any]) -> Any:
    """Returns a transformers tokenizer, with the file's chat template."""
    fields = _fields(metadata)
    if (model := fields.get("model")) not in ("gpt2", "llama"):
        raise ModelError(f"its tokenizer is of the kind {model!r}, and Reins reads gpt2 and llama. {USE_ORIGINAL}")
    for name in ("tokens", "token_type", "merges" if model == "gpt2" else "scores"):
        if name not in fields:
            raise ModelError(f"its metadata lacks tokenizer.ggml.{name}")
    tokens, kinds = fields["tokens"], fields["token_type"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    if len(vocabulary) < len(tokens):
        twice = next(token for number, token in enumerate(tokens) if vocabulary[token] != number)
        raise ModelError(f"its vocabulary has the token {twice!r} twice. {USE_ORIGINAL}")
    tokenizer, adds_bos = (_byte_level if model == "gpt2" else _sentencepiece)(fields, vocabulary)

    named = {
        name: tokens[fields[key]] for name, key in _NAMED_TOKENS.items() if fields.get(key, -1) in range(len(tokens))
    }
    added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in added
        ]
    )
    if fields.get("add_bos_token", adds_bos) and (bos := named.get("bos_token")):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=["bos", "$A"], special_tokens=[{"id": "bos", "ids": [vocabulary[bos]], "tokens": [bos]}]
        )
    template = metadata.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **named)


def end_tokens(metadata: dict[str, Any]) -> list[int]:
    fields = _fields(metadata)
    pairs = enumerate(zip(fields["tokens"], fields["token_type"], strict=True))
    known = [number for number, (token, kind) in pairs if token in END_TOKENS and kind == TokenType.CONTROL]
    return [fields[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in fields] + known


_NAMED_TOKENS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}


def _fields(metadata: dict[str, Any]) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _byte_level(fields: dict[str, Any], vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Also returns whether a text starts with the BOS token by default."""
    if not (splitting := SPLITTINGS.get(fields.get("pre", ""))):
        raise ModelError(
            f"its tokenizer splits text as {fields.get('pre')!r} (tokenizer.ggml.pre), and Reins knows only "
            f"{', '.join(SPLITTINGS)}. {USE_ORIGINAL}"
        )
    merges = [tuple(merge.split(" ")) for merge in fields["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def _sentencepiece(fields: dict[str, Any], vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """SentencePiece joins the neighbours whose joined token has the best score, so any cut of a token is a merge."""
    ranked = sorted(vocabulary, key=lambda token: -fields["scores"][vocabulary[token]])
    normal = (token for token in ranked if fields["token_type"][vocabulary[token]] == TokenType.NORMAL)
    cuts = ((token[:at], token[at:]) for token in normal for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    unknown = fields["tokens"][fields.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefixed = fields.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE)] * prefixed + [normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)
    return tokenizer, True
