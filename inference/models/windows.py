from typing import Any


def configured_window(config: Any, layer: int) -> int | None:
    """The sliding window that transformers would build into this layer's attention mask."""
    if config.model_type == "llama":  # some checkpoints carry a window that the architecture ignores
        return None
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None
