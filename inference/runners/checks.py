"""The checks at start-up. One that fails stops the engine, because a slower path would hide a broken one."""

from itertools import cycle, islice, pairwise
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.errors import ModelError
from inference.interface.params import SamplingParams
from inference.kernels.interface import GroupedProduct, Kernels, Product
from inference.kernels.plain.linear import PlainGroupedProduct, PlainProduct
from inference.kernels.quantized import Parts
from inference.runners.runner import ModelRunner, Sizes
from inference.scheduler.blocks import BLOCK_SIZE, blocks_for
from inference.scheduler.plan import Plan, Span
from inference.scheduler.sequence import Sequence
from inference.text.processor import ProcessorFactory
from inference.weights.checks import dtype_name

CHECK_TEXT = (
    "The river rose in the night, and by morning the lower road was under water. The baker, who had seen it all "
    "before, carried his flour upstairs, lit the oven and waited for the first boat."
)
CHECK_CUTS = (0, 19, 35, 36)  # a prompt, a chunk after cached tokens, and a single token
CHECK_TOKENS = 3  # for a product
# How far a product may be from the reference, as a share of its size. Rounding the inputs to 8 bits takes up to 0.01.
PRODUCT_TOLERANCE = 0.03
CURE = "Set REINS_FUSED=0 to serve on the slower general path, and report this"


def require_agreement(what: str, distance: float, tolerance: float) -> None:
    if not distance <= tolerance:
        raise ModelError(f"the kernels fail their check: {what} is off by {distance:.2f} of its size. {CURE}")


class CheckedKernels:
    """Compares the first product of each shape and type with the reference, while its weights are still unpacked."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._seen = kernels, set[Any]()
        self.description, self.device = kernels.description, kernels.device
        self.dtype, self.activations = kernels.dtype, kernels.activations
        self._generator = torch.Generator(kernels.device).manual_seed(0)

    def pack(self, parts: Parts, bias: Tensor | None, is_table: bool = False) -> Product:
        product = self._kernels.pack(parts, bias, is_table)
        if self._is_new(parts, bias is None, is_table):
            reference, inputs = PlainProduct(parts, bias, torch.float32), self._inputs(parts, CHECK_TOKENS)
            if (scales := getattr(product, "row_scales", None)) is None:
                found = product.multiply(inputs, inputs.dtype)
            else:
                inputs = inputs.to(torch.float8_e4m3fn)
                found = product.multiply(inputs, torch.float32) * scales + (0 if bias is None else bias)
            self._compare(parts, found, reference.multiply(inputs.float(), torch.float32))
            if is_table:
                rows = torch.tensor([0, parts[0].shape[0] // 2, parts[0].shape[0] - 1], device=self.device)
                self._compare(parts, product.look_up(rows), reference.look_up(rows))
        return product

    def pack_experts(self, parts: Parts, bias: Tensor | None, experts: int) -> GroupedProduct:
        product = self._kernels.pack_experts(parts, bias, experts)
        if self._is_new(parts, bias is None, "experts"):
            inputs = self._inputs(parts, CHECK_TOKENS, 1)
            chosen = torch.tensor([[0], [experts - 1], [experts // 2]], device=self.device)
            expected = PlainGroupedProduct(parts, bias, experts).multiply(inputs.float(), chosen, False)
            self._compare(parts, product.multiply(inputs, chosen, False), expected)
        return product

    def _is_new(self, parts: Parts, *details: Any) -> bool:
        key = *((part.shape, getattr(part, "kind", None)) for part in parts), *details
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _inputs(self, parts: Parts, *shape: int) -> Tensor:
        inputs = torch.randn(*shape, parts[0].shape[1], generator=self._generator, device=self.device)
        return inputs.to(self.activations)

    def _compare(self, parts: Parts, found: Tensor, expected: Tensor) -> None:
        if expected.to(self.activations).isfinite().all():  # an overflow is reported with the logits
            distance = (found.double() - expected).norm() / expected.double().norm().clamp(min=1e-12)
            require_agreement(f"the product with a {list(parts[0].shape)} matrix", distance.item(), PRODUCT_TOLERANCE)


def check_runner(runner: ModelRunner, tokenizer: Tokenizer, context: int | None) -> None:
    cuts = [cut for cut in CHECK_CUTS if context is None or cut <= context]
    cuts = cuts if len(cuts) > 1 else [0, 1]
    tokens, length = list(islice(cycle(tokenizer.encode(CHECK_TEXT).ids or [0]), cuts[-1])), cuts[-1]
    factory = ProcessorFactory(tokenizer, ModelCard(length + 1, tokenizer.get_vocab_size(), [], {}, None, {}, []))
    sequence = Sequence(factory.create(EngineRequest("check", [tokens], SamplingParams()))[0])
    sequence.blocks.extend(reversed(range(blocks_for(length))))
    sequence.window_blocks.extend(range(blocks_for(length)))
    slots = len(sequence.blocks) * BLOCK_SIZE
    plans = [Plan([Span(sequence, start, end, True)]) for start, end in pairwise(cuts)]
    runner.check(plans, Sizes(length + 1, 1, length, slots, slots))


@torch.inference_mode()
def logits_of(runner: ModelRunner, plans: list[Plan], sizes: Sizes) -> Tensor:
    """Runs the steps in a new cache, and refuses logits that are not numbers."""
    runner.allocate(sizes)
    logits = torch.cat([runner.run(plan).to("cpu", copy=True) for plan in plans])
    require_finite_logits(logits, runner.dtype)
    return logits


def require_finite_logits(logits: Tensor, dtype: torch.dtype) -> None:
    if not logits.amax(dim=1).isfinite().all():  # a model may rule a token out with minus infinity
        cure = "pass --dtype bfloat16 or float32" if dtype == torch.float16 else "its weights or config are damaged"
        raise ModelError(f"its logits overflow in {dtype_name(dtype)}, or are not numbers; {cure}")
