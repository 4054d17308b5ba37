"""The families whose images Reins takes: what each one's card says, and how its own processor is called."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from PIL.Image import Image
from tokenizers import Tokenizer

from inference.interface.errors import ModelError
from inference.interface.images import AREA, GRID, ROWS, SQUARE, TILES, ImageCard
from inference.kernels.interface import AttentionSpec
from inference.text.image_layouts import numbers_for

# By the wrapper's model type: its layout, and its processor that needs no torchvision.
FAMILIES = {
    "idefics3": (TILES, "Idefics3ImageProcessorPil"),
    "smolvlm": (TILES, "SmolVLMImageProcessorPil"),
    "qwen3_5": (GRID, "Qwen2VLImageProcessorPil"),
    "qwen3_5_moe": (GRID, "Qwen2VLImageProcessorPil"),
    "gemma3": (SQUARE, "Gemma3ImageProcessorPil"),
    "gemma4": (AREA, "Gemma4ImageProcessorPil"),
    "mistral3": (ROWS, "PixtralImageProcessorPil"),
}
LARGEST_SCALED_SIDE = 4096  # SmolVLM's processor allows no more


@dataclass(frozen=True)
class Vision:
    config: Any  # the wrapper's
    processor: Any
    card: ImageCard

    @classmethod
    def of(cls, config: Any, processor: Any, tokenizer: Tokenizer) -> "Vision":
        return cls(config, processor, _describe(config, processor, tokenizer))

    @property
    def stand_in(self) -> int:
        """The token that the model looks up at an image's places. Gemma 4 reads its per-layer embeddings there."""
        return (self.card.layout == AREA and self.config.text_config.pad_token_id) or 0

    @property
    def indivisible_tokens(self) -> int:
        """The most tokens that must be computed in one step, because they attend to each other."""
        numbers = self.card.numbers
        return (numbers.get("most_tokens") or numbers["tokens"]) if self.card.is_bidirectional else 0

    def looks_ahead(self, layer: AttentionSpec) -> bool:
        """In Gemma 4, only the layers with a window are bidirectional within an image."""
        return self.card.is_bidirectional and (self.card.layout == SQUARE or bool(layer.cache.window))

    def tower_inputs(self, image: Image, is_low_detail: bool, splits_tiles: bool) -> list[dict[str, Any]]:
        """The arguments of `get_image_features`, for one call or for one on each tile. None has any padding."""
        layout, numbers = self.card.layout, numbers_for(self.card, is_low_detail)
        made = self.processor([image], return_tensors="pt", **_settings(layout, numbers))
        pixels = made["pixel_values"]
        if layout == TILES:
            return [{"pixel_values": each} for each in (pixels.split(1, dim=1) if splits_tiles else [pixels])]
        if layout == AREA:
            positions = made["image_position_ids"]
            count = int((positions[0, :, 0] >= 0).sum())
            return [{"pixel_values": pixels[:, :count], "image_position_ids": positions[:, :count]}]
        return [{name: made[name] for name in ("pixel_values", "image_grid_thw", "image_sizes") if name in made}]


def read_vision(folder: Path, config: Any, tokenizer: Tokenizer) -> Vision | None:
    """None if the family is another, or the folder has no settings of a processor for images."""
    if config.model_type not in FAMILIES or config.vision_config is None or not _has_processor(folder):
        return None
    processor = getattr(transformers, FAMILIES[config.model_type][1]).from_pretrained(folder)
    return Vision.of(config, processor, tokenizer)


def _has_processor(folder: Path) -> bool:
    nested = folder / "processor_config.json"
    return (folder / "preprocessor_config.json").is_file() or (
        nested.is_file() and b'"image_processor"' in nested.read_bytes()
    )


def _describe(config: Any, processor: Any, tokenizer: Tokenizer) -> ImageCard:
    def spelling(name: str) -> str:
        if (text := tokenizer.id_to_token(getattr(config, name))) is None:
            raise ModelError(f"its tokenizer lacks the {name} of its config")
        return text

    layout, tower, token = FAMILIES[config.model_type][0], config.vision_config, spelling("image_token_id")
    if layout == TILES:
        numbers = {
            "splits": int(processor.do_image_splitting),
            "scaled_side": min(processor.size["longest_edge"], LARGEST_SCALED_SIDE),
            "side": processor.max_image_size["longest_edge"],
            "tokens": (tower.image_size // tower.patch_size // config.scale_factor) ** 2,
        }
        return ImageCard(layout, token, token, numbers, "<fake_token_around_image>", "<fake_token_around_image>")
    if layout == GRID:
        numbers = {"least_pixels": processor.size["shortest_edge"], "most_pixels": processor.size["longest_edge"]}
        numbers["side"] = processor.patch_size * processor.merge_size
        opener, closer = spelling("vision_start_token_id"), spelling("vision_end_token_id")
        return ImageCard(layout, token, token, numbers, opener, closer)
    if layout == ROWS:
        numbers = {"side": tower.patch_size * config.spatial_merge_size, "longest_side": processor.size["longest_edge"]}
        return ImageCard(layout, token, token, numbers, closer="[IMG_END]")
    opener, closer = spelling("boi_token_id"), spelling("eoi_token_id")
    if layout == SQUARE:
        return ImageCard(layout, opener, token, {"tokens": config.mm_tokens_per_image}, opener, closer, True)
    numbers = {"side": processor.patch_size * processor.pooling_kernel_size, "most_tokens": processor.max_soft_tokens}
    is_bidirectional = config.text_config.use_bidirectional_attention == "vision"
    return ImageCard(layout, token, token, numbers, opener, closer, is_bidirectional)


def _settings(layout: str, numbers: dict[str, int]) -> dict[str, Any]:
    """A card's numbers, as the processor names them."""
    if layout == TILES:
        return {"do_image_splitting": bool(numbers["splits"])}
    if layout == GRID:
        return {"size": {"shortest_edge": numbers["least_pixels"], "longest_edge": numbers["most_pixels"]}}
    if layout == ROWS:
        return {"size": {"longest_edge": numbers["longest_side"]}, "patch_size": numbers["side"]}
    return {"max_soft_tokens": numbers["most_tokens"]} if layout == AREA else {"do_pan_and_scan": False}
