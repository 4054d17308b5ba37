"""A prompt with images, as transformers' own processors make it.

A whole processor needs torchvision for its videos, or even to be imported. So this gives the methods that write an
image's tokens an object that has only what they read, beside the real image processor.
"""

import sys
from importlib import import_module
from types import SimpleNamespace

import torch
import transformers

from inference.models.vision import FAMILIES

_TILES = "idefics3", "Idefics3Processor", "<image>"
_WRITERS = {  # the module and class of each family's processor, and the placeholder that it replaces
    "idefics3": _TILES,
    "smolvlm": _TILES,
    "gemma3": ("gemma3", "Gemma3Processor", "<start_of_image>"),
    "gemma4": ("gemma4", "Gemma4Processor", "<|image|>"),
    "mistral3": ("pixtral", "PixtralProcessor", "[IMG]"),
    "qwen3_5": ("qwen3_vl", "Qwen3VLProcessor", "<|image_pad|>"),
}


def image_inputs(config, processor, images, **options):
    """What the image processor gives, and the text that stands for each image."""
    module, name, placeholder = _WRITERS[config.model_type]
    tower, state = config.vision_config, SimpleNamespace(image_processor=processor, image_token=placeholder)
    if module == "idefics3":
        state.image_seq_len = (tower.image_size // tower.patch_size) ** 2 // config.scale_factor**2
        state.fake_image_token, state.global_image_tag = "<fake_token_around_image>", "<global-img>"
        images, options = [images], options | {"return_row_col_info": True}
    elif module == "gemma3":
        soft = "<image_soft_token>" * config.mm_tokens_per_image
        state.full_image_sequence = f"\n\n<start_of_image>{soft}<end_of_image>\n\n"
    elif module == "gemma4":
        state.boi_token, state.eoi_token = "<|image>", "<image|>"
    elif module == "pixtral":
        state.patch_size, state.spatial_merge_size = tower.patch_size, config.spatial_merge_size
        state.image_break_token, state.image_end_token = "[IMG_BREAK]", "[IMG_END]"
        needs_torchvision = "transformers.models.pixtral.image_processing_pixtral"
        sys.modules.setdefault(needs_torchvision, import_module(type(processor).__module__))  # it has the same function
        options["patch_size"] = tower.patch_size * config.spatial_merge_size
    made = dict(processor(images, return_tensors="pt", **options))
    writer = vars(getattr(import_module(f"transformers.models.{module}.processing_{module}"), name))
    count = len(images[0] if module == "idefics3" else images)
    return made, [writer["replace_image_token"](state, made, at) for at in range(count)]


def processed(config, folder, tokenizer, text, images, is_low_detail=False):
    """The arguments of `generate`. Only SmolVLM's can be had with low detail."""
    made = {}
    if images:
        processor = getattr(transformers, FAMILIES[config.model_type][1]).from_pretrained(folder)
        options = {"do_image_splitting": False} if is_low_detail else {}
        made, written = image_inputs(config, processor, images, **options)
        first, *others = text.split(_WRITERS[config.model_type][2])
        text = first + "".join(own + after for own, after in zip(written, others, strict=True))
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    types = {"gemma3": "token_type_ids", "gemma4": "mm_token_type_ids", "qwen3_5": "mm_token_type_ids"}
    if config.model_type in types:
        made[types[config.model_type]] = (ids == config.image_token_id).long()
    unused = "rows", "cols", "num_crops", "num_soft_tokens_per_image"
    return {"input_ids": ids, **{name: value for name, value in made.items() if name not in unused}}
