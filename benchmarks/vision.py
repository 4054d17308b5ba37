"""Tiny random models of each family that takes images, and pictures to show them."""

import base64
import random
from copy import deepcopy
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from benchmarks.models import FAMILIES, TINY

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Each tiny model's tokenizer has these, and then a token for each byte.
SPECIAL_TOKENS = [
    *("<pad>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<start_of_image>", "<image_soft_token>"),
    *("<end_of_image>", "<|image>", "<|image|>", "<image|>", "[IMG]", "[IMG_BREAK]", "[IMG_END]", "<|video|>"),
]
VOCABULARY = len(SPECIAL_TOKENS) + 256
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER_SCALE = 0.1  # of its weights. With their usual 0.02, all images would look alike to the text model


class VisionFamily(NamedTuple):
    text: dict[str, Any]
    tower: dict[str, Any]
    wrapper: dict[str, Any]  # A text among its values stands for that token's id.
    processor: dict[str, Any]
    written: str  # by the chat template, for an image


_TILES = VisionFamily(
    {"model_type": "llama"},
    _TOWER | {"image_size": 32, "patch_size": 4},
    {"scale_factor": 2, "image_token_id": "<image>"},
    {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    "<image>",
)
VISION_FAMILIES = {
    "idefics3": _TILES,
    "smolvlm": _TILES,
    "gemma3": VisionFamily(
        FAMILIES["gemma3"] | {"tie_word_embeddings": True},
        _TOWER | {"image_size": 48, "patch_size": 4, "vision_use_head": False},
        {
            "mm_tokens_per_image": 36,  # more than the window
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        {"size": {"height": 48, "width": 48}},
        "<start_of_image>",
    ),
    "gemma4": VisionFamily(
        FAMILIES["gemma4"] | {"vocab_size_per_layer_input": VOCABULARY, "use_bidirectional_attention": "vision"},
        _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "patch_size": 2, "position_embedding_size": 256},
        {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"},
        {"patch_size": 2, "max_soft_tokens": 70},
        "<|image|>",
    ),
    "mistral3": VisionFamily(
        FAMILIES["mistral"],
        _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 64, "patch_size": 4},
        {"image_token_index": "[IMG]", "tie_word_embeddings": False},
        {"size": {"longest_edge": 64}, "patch_size": 4},
        "[IMG]",
    ),
    "qwen3_5": VisionFamily(
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 32),
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]},
            "partial_rotary_factor": 0.5,
        },
        {"hidden_size": 32, "intermediate_size": 64, "depth": 2, "num_heads": 2, "patch_size": 4}
        | {"out_hidden_size": TINY["hidden_size"], "num_position_embeddings": 64},
        {
            "image_token_id": "<|image_pad|>",
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
        },
        {"size": {"shortest_edge": 16 * 16, "longest_edge": 56 * 56}, "patch_size": 4},
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
}


def save_tiny_vision(folder: Path, family: str, **text: Any) -> Any:
    """Saves the model, its tokenizer and its processor's settings, and returns the model."""
    import torch
    import transformers

    from inference.models.vision import FAMILIES as PROCESSORS

    own = deepcopy(VISION_FAMILIES[family])
    wrapper = {
        name: SPECIAL_TOKENS.index(each) if isinstance(each, str) else each for name, each in own.wrapper.items()
    }
    config = transformers.AutoConfig.for_model(
        family,
        text_config=TINY | {"vocab_size": VOCABULARY} | own.text | text,
        vision_config=own.tower,
        **wrapper,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for name, tensor in model.named_parameters():
        if "norm" in name or name.endswith("bias") or tensor.min() == tensor.max():
            tensor += 0.2 * torch.randn_like(tensor)
        elif not any(part in name for part in ("language_model", "text_model", "lm_head")):
            tensor.normal_(0, _TOWER_SCALE)
    model.save_pretrained(folder)
    byte_tokenizer(own.written).save_pretrained(folder)
    getattr(transformers, PROCESSORS[family][1])(**own.processor).save_pretrained(folder)
    return model


def byte_tokenizer(written: str) -> Any:
    from tokenizers import Tokenizer, decoders
    from tokenizers.models import BPE
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import PreTrainedTokenizerFast

    names = [*SPECIAL_TOKENS, *sorted(ByteLevel.alphabet())]
    tokenizer = Tokenizer(BPE({name: token for token, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    template = (
        "{% for m in messages %}<s>{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + written + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=template)


def picture(seed: int, width: int, height: int) -> Image.Image:
    """Coloured shapes, which differ with the seed."""
    rng, image = random.Random(seed), Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(image)
    for _ in range(12):
        (left, right), (top, bottom) = (sorted(rng.choices(range(side), k=2)) for side in (width, height))
        rng.choice([draw.ellipse, draw.rectangle])((left, top, right, bottom), tuple(rng.choices(range(256), k=3)))
    return image


def as_file(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
