"""The general path: runs a transformers model's own modules, with paged attention through AttentionInterface."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface

from inference.interface.errors import ModelError
from inference.kernels.attention import AttentionParams, LayerCache, LayerShape, attend
from inference.kernels.transfers import Batch
from inference.models.checkpoint import configured_window
from inference.models.runner import Sizes
from inference.scheduler.metadata import build_metadata
from inference.scheduler.plan import Span

ATTENTION = "reins_paged"
# Tensors that models hand to their attention function, but that attention has no use for.
HARMLESS_TENSORS = frozenset({"position_ids", "cache_position", "logits_to_keep"})


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """queries, keys, values: [1, heads, tokens, size]. Returns [1, tokens, heads, size]."""
    handle = options.pop("reins_handler")
    packed = (tensor[0].transpose(0, 1) for tensor in (queries, keys, values))
    return handle(module, *packed, options | {"attention_mask": attention_mask})[None], None


AttentionInterface.register(ATTENTION, _attention)


def check_config(config: Any) -> None:
    """Refuses the architectures that can be told from their configuration, before any weights are downloaded."""
    name = (config.architectures or [config.model_type])[0]
    _check_layers(name, config.get_text_config())
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_own_code:
        raise _refusal(name, "transformers does not load it as a model of text alone")


def _check_layers(name: str, config: Any) -> None:
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise _refusal(name, f"it has layers of type {', '.join(sorted(other))}")


class GeneralModel:
    description = "general path"

    def __init__(self, source: Any, device: torch.device) -> None:
        self.dtype: torch.dtype = source.dtype
        self.device = device
        self.layer_shapes: list[LayerShape] = []
        self._params: list[AttentionParams] = []
        self._source = source
        self._config = source.config.get_text_config()
        self._check_architecture()
        source.set_attn_implementation(ATTENTION)
        source.to(device)
        self._discover_layers()

    def allocate(self, sizes: Sizes) -> None:
        slots = sizes.cache_tokens
        self.cache = [LayerCache.allocate(shape, slots, self.dtype, self.device) for shape in self.layer_shapes]

    def run(self, plan: list[Span], drawn: Tensor | None = None) -> Tensor:
        batch = Batch.upload(build_metadata(plan, None), self.device, drawn)
        layers = zip(self.cache, self._params, strict=True)

        def attend_layer(module: Any, queries: Tensor, keys: Tensor, values: Tensor, options: Any) -> Tensor:
            stored, params = next(layers)
            stored.store(batch.slots, keys, values)
            return attend(queries.to(self.dtype), stored, batch, params)

        return self._call(batch.tokens, batch.positions, batch.sampled, attend_layer).float()

    def _call(self, tokens: Tensor, positions: Tensor, rows: Tensor, handler: Callable[..., Tensor]) -> Tensor:
        output = self._source(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=rows,
            reins_handler=handler,
        )
        return output.logits[0]

    def _check_architecture(self) -> None:
        if not self._source.is_backend_compatible():
            raise self._refusal("its attention does not go through transformers' AttentionInterface")
        _check_layers(type(self._source).__name__, self._config)
        if getattr(self._source, "_is_stateful", False):
            raise self._refusal("it keeps a recurrent state")

    @torch.inference_mode()
    def _discover_layers(self) -> None:
        """Runs two tokens, to learn each layer's shape and to refuse attention features that `attend` lacks."""

        def inspect_layer(module: Any, queries: Tensor, keys: Tensor, values: Tensor, options: Any) -> Tensor:
            extra = [name for name, value in options.items() if torch.is_tensor(value) and name not in HARMLESS_TENSORS]
            if extra:
                raise self._refusal(f"its attention needs {', '.join(extra)}")
            causal = (
                options.get("is_causal"),
                getattr(module, "is_causal", None),
                getattr(self._config, "is_causal", None),
            )
            if False in causal:
                raise self._refusal("its attention is not causal")
            layer = getattr(module, "layer_idx", None)
            window = options.get("sliding_window") or configured_window(
                self._config, len(self._params) if layer is None else layer
            )
            scale = options.get("scaling") or queries.shape[2] ** -0.5
            self._params.append(AttentionParams(scale, window, options.get("softcap")))
            self.layer_shapes.append(LayerShape(keys.shape[1], keys.shape[2], values.shape[2]))
            return values.new_zeros(*queries.shape[:2], values.shape[2])

        pair = torch.arange(2, device=self.device)
        try:
            logits = self._call(pair, pair, pair[1:], inspect_layer)
        except ModelError:
            raise
        except Exception as error:
            raise self._refusal(f"it cannot run on packed tokens ({type(error).__name__}: {error})") from error
        if len(self._params) < self._config.num_hidden_layers:
            raise self._refusal("some of its layers do not use attention")
        if len(logits) != 1:
            raise self._refusal("it ignores logits_to_keep")

    def _refusal(self, reason: str) -> ModelError:
        return _refusal(type(self._source).__name__, reason)


def _refusal(architecture: str, reason: str) -> ModelError:
    return ModelError(f"{architecture} is not supported: {reason}. Run it on another server, and pass --upstream")
