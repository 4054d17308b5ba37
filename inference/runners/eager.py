"""Calls a model's modules one by one, with attention in plain torch. The other runners are checked against it."""

from contextlib import nullcontext

import torch
from torch import Tensor

from inference.kernels.plain.attention import allocate_caches, attend
from inference.kernels.plain.recurrent import PlainRecurrence, States
from inference.kernels.transfers import Batch
from inference.layers import ops
from inference.layers.model import Model
from inference.runners.checks import logits_of
from inference.runners.eager_adapters import EagerAdapters
from inference.runners.runner import Sizes
from inference.scheduler.metadata import build_metadata
from inference.scheduler.plan import Plan


class EagerRunner:
    def __init__(self, model: Model) -> None:
        self.model, self.cache_specs, self.description = model, model.cache_specs, model.kernels.description
        self.dtype, self.device, self.state_specs = model.kernels.dtype, model.kernels.device, model.state_specs
        self.adapters = EagerAdapters(model)

    def check(self, plans: list[Plan], sizes: Sizes) -> None:
        logits_of(self, plans, sizes)

    def refresh(self) -> None:
        """It reads the weights where they are."""

    def allocate(self, sizes: Sizes) -> None:
        slots = sizes.cache_tokens, sizes.window_tokens
        self.cache = allocate_caches(self.model.attention, *slots, self.dtype, self.device)
        self.states = States(self.state_specs, sizes.state_slots, self.device)

    @torch.inference_mode()
    def run(self, plan: Plan, drawn: Tensor | None = None) -> Tensor:
        step, images = build_metadata(plan, None, bool(self.state_specs)), self.model.images
        if images:
            embeddings = torch.empty(
                plan.tokens, images.width, dtype=self.model.kernels.activations, device=self.device
            )
            step = images.add_to(step, plan, embeddings)
        batch = Batch.upload(step, self.device, drawn)
        layers = zip(self.cache, self.model.attention, strict=True)

        def attend_layer(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            cache, spec = next(layers)
            if spec.shares is None:
                cache.store(batch.window_slots if spec.cache.window else batch.slots, keys, values)
            return attend(queries.to(self.dtype), cache, batch, spec).to(queries.dtype)

        self.states.restore(plan.restores)
        with (
            ops.recurring(PlainRecurrence(self.states, batch.host)),
            self.adapters.applied(plan),
            images.given(batch.image_marks, embeddings) if images and len(step.image_marks) else nullcontext(),
        ):
            hidden = self.model.hidden_states(batch.tokens, batch.rope_positions, attend_layer)
        return self.model.logits(hidden[batch.sampled])
