"""The mixers of hybrid models, on the packed tokens of a step.

Each keeps transformers' module with its parameters and projections, and replaces its `forward`. What looks at earlier
tokens goes through two operators: a short causal convolution, and a scan, which is linear attention with a decay.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from inference.kernels.interface import ConvolutionSpec, ScanSpec, StateSpec
from inference.layers import ops

UNIT_EPSILON = 1e-6


def _convolve(module: nn.Conv1d, inputs: Tensor) -> Tensor:
    return ops.convolve(inputs, module.weight[:, 0], module.bias)


def _to_unit_length(heads: Tensor) -> Tensor:
    heads = heads.float()
    return heads * torch.rsqrt((heads * heads).sum(dim=-1, keepdim=True) + UNIT_EPSILON)


class GatedDeltaNet(nn.Module):
    """Qwen3.5's."""

    def forward(self: Any, hidden_states: Tensor, **options: Any) -> Tensor:
        mixed, gates, rates, steps = self._project(hidden_states[0])
        mixed = self.act(_convolve(self.conv1d, mixed))
        queries, keys, values = mixed.split([self.key_dim, self.key_dim, self.value_dim], dim=1)
        queries, keys = (_to_unit_length(each.unflatten(1, (-1, self.head_k_dim))) for each in (queries, keys))
        decays = -self.A_log.float().exp() * F.softplus(steps.float() + self.dt_bias)
        values = values.unflatten(1, (-1, self.head_v_dim)).contiguous()
        out = ops.scan(queries * self.head_k_dim**-0.5, keys, values, decays, rates.float().sigmoid(), True)
        return self.out_proj(self.norm(out, gates.unflatten(1, (-1, self.head_v_dim))).flatten(1))[None]

    def _project(self: Any, x: Tensor) -> tuple[Tensor, ...]:
        return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's, whose two projections have all that belongs to a key head side by side."""

    def _project(self: Any, x: Tensor) -> tuple[Tensor, ...]:
        heads, sizes = (self.num_k_heads, -1), [self.head_k_dim] * 2 + [self.value_dim // self.num_k_heads] * 2
        *mixed, gates = (each.flatten(1) for each in self.in_proj_qkvz(x).unflatten(1, heads).split(sizes, dim=2))
        rates, steps = (each.flatten(1) for each in self.in_proj_ba(x).unflatten(1, heads).chunk(2, dim=2))
        return torch.cat(mixed, dim=1), gates, rates, steps


class Mamba2(nn.Module):
    """In the scan's terms, its C are the queries, its B the keys, and its time steps the rates."""

    def forward(self: Any, hidden_states: Tensor, **options: Any) -> Tensor:
        inner, groups = self.intermediate_size, self.n_groups * self.ssm_state_size
        gates, mixed, steps = self.in_proj(hidden_states[0]).split([inner, self.conv_dim, self.num_heads], dim=1)
        values, keys, queries = self.act(_convolve(self.conv1d, mixed)).split([inner, groups, groups], dim=1)
        queries, keys = (each.unflatten(1, (self.n_groups, -1)).float().contiguous() for each in (queries, keys))
        values = values.unflatten(1, (self.num_heads, -1)).contiguous()
        steps = F.softplus(steps.float() + self.dt_bias).clamp(*self.time_step_limit or (0, math.inf))
        out = ops.scan(queries, keys, values, -self.A_log.float().exp() * steps, steps, False)
        out = self.norm((out + values * self.D[:, None]).flatten(1), gates)
        return self.out_proj(out.to(hidden_states.dtype))[None]


class ShortConvolution(nn.Module):
    """LFM2's, which has a gate on each side of the convolution."""

    def forward(self: Any, hidden_states: Tensor, **options: Any) -> Tensor:
        before, after, x = self.in_proj(hidden_states[0]).chunk(3, dim=1)
        return self.out_proj(after * _convolve(self.conv, before * x))[None]


# By model type: the name of transformers' class, and ours. Other hybrids have mixers that look alike but differ.
MIXERS: dict[str, tuple[str, type[nn.Module]]] = {
    "qwen3_5_text": ("Qwen3_5GatedDeltaNet", GatedDeltaNet),
    "qwen3_5_moe_text": ("Qwen3_5MoeGatedDeltaNet", GatedDeltaNet),
    "qwen3_next": ("Qwen3NextGatedDeltaNet", InterleavedGatedDeltaNet),
    "granitemoehybrid": ("GraniteMoeHybridMambaLayer", Mamba2),
    "nemotron_h": ("NemotronHMamba2Mixer", Mamba2),
    "lfm2": ("Lfm2ShortConv", ShortConvolution),
    "lfm2_moe": ("Lfm2MoeShortConv", ShortConvolution),
}


def is_known_hybrid(config: Any) -> bool:
    """A checkpoint's own code may use the same names for anything."""
    return config.model_type in MIXERS and type(config).__module__.startswith("transformers.")


def swap_mixers(model: Any) -> int:
    """Changes the modules in place, so that their parameters keep their names. Returns how many the model has."""
    if not is_known_hybrid(model.config):
        return 0
    name, ours = MIXERS[model.config.model_type]
    mixers = [module for module in model.modules() if type(module).__name__ in (name, ours.__name__)]
    for mixer in mixers:
        mixer.__class__ = ours
        if isinstance(mixer, GatedDeltaNet):
            mixer.act = ACT2FN[model.config.hidden_act]
    return len(mixers)


class Probe:
    """Stands in for the kernels, and notes what each of their calls keeps."""

    def __init__(self) -> None:
        self.specs: list[StateSpec] = []

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.specs.append(ConvolutionSpec(*weight.shape))
        return inputs.clone(memory_format=torch.contiguous_format)

    def scan(self, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, rates: Tensor, delta: bool) -> Tensor:
        self.specs.append(ScanSpec(*keys.shape[1:], *values.shape[1:]))
        return values.clone()
