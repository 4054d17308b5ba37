"""A causal model of transformers with our layers in it, on the packed tokens of a step."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from inference.interface.errors import ModelError
from inference.kernels.interface import AttentionSpec, CacheSpec, Kernels, StateSpec
from inference.layers import attention, ops, recurrent
from inference.layers.adapters import Sites
from inference.layers.images import ImageInputs
from inference.layers.reading import Filled
from inference.layers.rotary import swap_rotary
from inference.layers.skeleton import FEED_FORWARD_TYPES, refusal
from inference.models.vision import Vision


class Model:
    """`module` is a skeleton that has been filled."""

    def __init__(self, module: Any, filled: Filled, kernels: Kernels, vision: Vision | None = None) -> None:
        self.config, self.filled, self.kernels = module.config, filled, kernels
        module.set_attn_implementation(attention.IMPLEMENTATION)
        # Some families search each input for the padding token. Some configs refuse to have it set to None.
        vars(module.config)["pad_token_id"] = None
        swap_rotary(module, kernels.activations, kernels.device)
        name, self.body = next(each for each in module.named_children() if isinstance(each[1], PreTrainedModel))
        self.sites = Sites(name, self.body)
        # What follows the body differs by family: a scale, a soft cap, a bias. So the model's own `forward` does that.
        self._head = copy.copy(module)
        self._head._modules = module._modules | {name: _NoBody()}
        # Both are in the order in which the layers run.
        self.attention, self.state_specs = self._probe(module, recurrent.swap_mixers(module))
        self.images = ImageInputs(self.body, vision) if vision else None
        if vision:
            self.attention = [replace(spec, looks_ahead=vision.looks_ahead(spec)) for spec in self.attention]

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [spec.cache for spec in self.attention if spec.shares is None]

    def hidden_states(self, tokens: Tensor, rope_positions: Tensor, attend: ops.Attend) -> Tensor:
        """Takes [tokens], and returns [tokens, hidden]."""
        earlier = ops.ATTEND.set(attend)
        try:
            return self.body(input_ids=tokens[None], position_ids=rope_positions[None], use_cache=False)[0][0]
        finally:
            ops.ATTEND.reset(earlier)

    def logits(self, hidden: Tensor) -> Tensor:
        """Takes some rows of the hidden states, and returns float32 [rows, vocabulary]."""
        if not len(hidden):
            return hidden.new_empty(0, self.config.vocab_size, dtype=torch.float32)
        return self._head(inputs_embeds=hidden[None]).logits[0].float()

    @torch.inference_mode()
    def _probe(self, module: Any, mixers: int) -> tuple[list[AttentionSpec], list[StateSpec]]:
        """Runs two tokens, to learn what each layer keeps and to refuse the features that the kernels lack."""
        name, probe, states = type(module).__name__, attention.Probe(module), recurrent.Probe()
        pair = torch.arange(2, device=self.kernels.device)[None]
        try:
            with ops.recurring(states):
                self.logits(self.body(input_ids=pair, position_ids=pair, use_cache=False, reins_probe=probe)[0][0])
        except (ModelError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise refusal(name, f"it cannot run on packed tokens ({type(error).__name__}: {error})") from error
        feed_forward = sum(each in FEED_FORWARD_TYPES for each in getattr(self.config, "layer_types", None) or ())
        if len(probe.specs) + mixers + feed_forward < self.config.num_hidden_layers:
            raise refusal(name, "some of its layers do not use attention")
        self.filled.copies += probe.sinks
        return probe.specs, states.specs


class _NoBody(nn.Module):
    """Gives the embeddings back as the hidden states."""

    @property
    def decoder(self) -> nn.Module:
        return self

    def forward(self, *arguments: Any, inputs_embeds: Tensor, **options: Any) -> "_States":
        return _States([inputs_embeds])


class _States(list[Tensor]):
    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None
