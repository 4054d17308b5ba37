"""Builds the tokenizer that a GGUF file describes.

The file has the vocabulary, but only a name for the way that text is split before merging. A wrong split still gives
valid tokens, and worse answers, so a name that is not known here is refused.
"""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from inference.interface.errors import ModelError
from inference.weights.gguf.end_tokens import end_markers

SPACE = "\u2581"  # how SentencePiece writes one
USE_ORIGINAL = "Serve the original checkpoint with --quantize, or run this file on llama.cpp and pass --upstream"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN35 = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_GPT4O = f"(?:{_CASED_WORDS}){_CONTRACTION}?" + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges give
    adds_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # the text is first normalized to NFC


SPLITTINGS = {
    "gpt-2": Splitting((_GPT2,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(("dbrx", "chatglm-bpe"), Splitting((_LLAMA3,))),
    **dict.fromkeys(("smaug-bpe", "glm4"), Splitting((_LLAMA3,), whole_words=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), Splitting((_LLAMA3,), whole_words=True, adds_bos=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting((_QWEN2,), composes=True)),
    "qwen35": Splitting((_QWEN35,), composes=True),
    "lfm2": Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
    **dict.fromkeys(("tekken", "pixtral"), Splitting((_TEKKEN,), whole_words=True, adds_bos=True)),
    "gpt-4o": Splitting((_GPT4O,)),
}
_REQUIRED = {"gpt2": "merges", "llama": "scores", "gemma4": "merges"}  # by the kind of tokenizer
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_NAMED_TOKENS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}


def tokenizer_fields(metadata: dict[str, Any]) -> dict[str, Any]:
    """The keys under `tokenizer.ggml`, with llama.cpp's defaults. Refuses a tokenizer that cannot be built."""
    prefix = "tokenizer.ggml."
    fields = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    if (model := fields.get("model")) not in _REQUIRED:
        known = ", ".join(_REQUIRED)
        raise ModelError(f"its tokenizer is of the kind {model!r}, and Reins reads {known}. {USE_ORIGINAL}")
    for name in ("tokens", "token_type", _REQUIRED[model]):
        if name not in fields:
            raise ModelError(f"its metadata lacks {prefix}{name}")
    if model == "llama":
        return _SENTENCEPIECE_IDS | {"add_bos_token": True, "add_space_prefix": True} | fields
    if model == "gemma4":  # its first files say that it has no BOS, by mistake
        return fields | {"add_bos_token": True, "add_space_prefix": False}
    if not (splitting := SPLITTINGS.get(fields.get("pre", ""))):
        raise ModelError(
            f"its tokenizer splits text as {fields.get('pre')!r} (tokenizer.ggml.pre), and Reins knows only "
            f"{', '.join(SPLITTINGS)}. {USE_ORIGINAL}"
        )
    return {"add_bos_token": splitting.adds_bos} | fields


def read_tokenizer(metadata: dict[str, Any]) -> Any:
    """Returns a transformers tokenizer, with the file's chat templates."""
    fields = tokenizer_fields(metadata)
    tokens = fields["tokens"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    if len(vocabulary) < len(tokens):
        twice = next(token for number, token in enumerate(tokens) if vocabulary[token] != number)
        raise ModelError(f"its vocabulary has the token {twice!r} twice. {USE_ORIGINAL}")
    tokenizer = (_byte_level if fields["model"] == "gpt2" else _sentencepiece)(fields, vocabulary)
    tokenizer.add_tokens(_added_tokens(fields, metadata.get("general.name", "")))
    named = {
        name: tokens[fields[key]] for name, key in _NAMED_TOKENS.items() if fields.get(key, -1) in range(len(tokens))
    }
    if bos := fields["add_bos_token"] and named.get("bos_token"):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=["bos", "$A"], special_tokens=[{"id": "bos", "ids": [vocabulary[bos]], "tokens": [bos]}]
        )
    wrapper = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_templates(metadata), **named)
    wrapper.starts_chats_with_bos = bool(bos)  # llama.cpp adds it, so many files' templates leave it out
    return wrapper


def _templates(metadata: dict[str, Any]) -> str | dict[str, str] | None:
    prefix = "tokenizer.chat_template."
    named = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    default = metadata.get("tokenizer.chat_template") or named.get("tool_use")
    return named | {"default": default} if named and default else default


def _added_tokens(fields: dict[str, Any], model_name: str) -> list[AddedToken]:
    """The tokens that are found in a text before it is split."""
    kinds = dict(zip(fields["tokens"], fields["token_type"], strict=True))
    kinds |= dict.fromkeys(end_markers(fields), TokenType.CONTROL)
    # Phi-3's markers take the spaces after them. No key says so, and llama.cpp too goes by the model's name.
    is_phi3 = "phi-3" in model_name.lower() or "phi3" in model_name.lower()
    return [
        AddedToken(
            token,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in kinds.items()
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    ]


def _byte_level(fields: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    splitting = SPLITTINGS[fields["pre"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, _listed_merges(fields), ignore_merges=splitting.whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(fields: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    merges = _scored_merges(fields, vocabulary) if fields["model"] == "llama" else _listed_merges(fields)
    unknown = fields["tokens"][fields.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefixed = fields["add_space_prefix"]
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE)] * prefixed + [normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)
    return tokenizer


def _listed_merges(fields: dict[str, Any]) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in fields["merges"]]


def _scored_merges(fields: dict[str, Any], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose joined token has the best score, so any cut of a token is a merge."""
    ranked = sorted(vocabulary, key=lambda token: -fields["scores"][vocabulary[token]])
    normal = (token for token in ranked if fields["token_type"][vocabulary[token]] == TokenType.NORMAL)
    cuts = ((token[:at], token[at:]) for token in normal for at in range(1, len(token)))
    return [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
