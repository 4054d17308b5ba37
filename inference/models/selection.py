"""Chooses how a model runs. A fused path has to agree with the general one before it serves."""

from collections.abc import Callable
from itertools import cycle, islice, pairwise
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.errors import ModelError
from inference.interface.params import SamplingParams
from inference.models.cpu import CpuModel
from inference.models.formats import dtype_name
from inference.models.llama import Weights, is_llama
from inference.models.runner import ModelRunner, Sizes
from inference.scheduler.blocks import BLOCK_SIZE, blocks_for
from inference.scheduler.plan import Span
from inference.scheduler.sequence import Sequence
from inference.text.processor import ProcessorFactory

CHECK_TEXT = (
    "The river rose in the night, and by morning the lower road was under water. The baker, who had seen it all "
    "before, carried his flour upstairs, lit the oven and waited for the first boat."
)
CHECK_CUTS = (0, 19, 35, 36)  # a prompt, a chunk after cached tokens, and a single token
# How far the paths' logits may be apart, as a share of their standard deviation. Unrelated ones are 1.4 apart.
TOLERANCE = {torch.float32: 0.01, torch.float16: 0.2, torch.bfloat16: 0.2}
QUANTIZED_TOLERANCE = 0.2  # the CPU kernels round the inputs of each quantized matrix to 8 bits


class DisagreementError(Exception):
    """The fused path computes other logits than the general one."""


def fused_path(source: Any, device: torch.device) -> Callable[[Weights], ModelRunner] | None:
    """Returns the function that makes a fused model from the weights of `source`, if there is one."""
    if not is_llama(source):
        return None
    if device.type == "cuda":
        return _on_cuda
    return CpuModel if CpuModel.supports(source) else None


def quantized_path(source: Any, dtype: torch.dtype, device: torch.device) -> Callable[[Weights], ModelRunner]:
    """Like `fused_path`, but no other path runs quantized weights, so it says why there is none."""
    if device.type != "cuda" and dtype == torch.float16:
        raise ModelError("on a CPU, quantized weights need --dtype auto, float32 or bfloat16")
    if not (fuse := fused_path(source, device)):
        raise ModelError("on a CPU, quantized weights need a model whose head size is a multiple of 32")
    return fuse


def check_prompt(tokenizer: Tokenizer, context: int | None) -> tuple[list[int], list[int]]:
    """The tokens of a short prompt, and the positions at which it is cut into parts."""
    cuts = [cut for cut in CHECK_CUTS if context is None or cut <= context]
    cuts = cuts if len(cuts) > 1 else [0, 1]
    return list(islice(cycle(tokenizer.encode(CHECK_TEXT).ids), cuts[-1])), cuts


@torch.inference_mode()
def check_logits(model: ModelRunner, tokenizer: Tokenizer, context: int | None) -> Tensor:
    """The logits at the end of each part of the check's prompt."""
    tokens, cuts = check_prompt(tokenizer, context)
    length = len(tokens)
    factory = ProcessorFactory(tokenizer, ModelCard(length + 1, tokenizer.get_vocab_size(), [], {}, None, {}, []))
    sequence = Sequence(*factory.create(EngineRequest("check", [tokens], SamplingParams())))
    sequence.blocks = list(reversed(range(blocks_for(length))))
    model.allocate(Sizes(length + 1, 1, length, len(sequence.blocks) * BLOCK_SIZE))
    parts = pairwise(cuts)
    return torch.cat([model.run([Span(sequence, start, end, True)]).to("cpu", copy=True) for start, end in parts])


def require_finite(logits: Tensor, dtype: torch.dtype) -> None:
    if not logits.amax(dim=1).isfinite().all():  # a model may rule a token out with minus infinity
        cure = "pass --dtype bfloat16 or float32" if dtype == torch.float16 else "its weights or config are damaged"
        raise ModelError(f"its logits overflow in {dtype_name(dtype)}, or are not numbers; {cure}")


def require_agreement(found: Tensor, expected: Tensor, tolerance: float) -> None:
    distance = ((found - expected).std(dim=1) / expected.std(dim=1).clamp(min=1e-6)).max().item()
    if not distance <= tolerance:
        raise DisagreementError(f"its logits differ from the general path's by {distance:.2f} of their spread")


def _on_cuda(weights: Weights) -> ModelRunner:
    from inference.models.cuda import CudaModel  # Triton comes only with torch's CUDA builds

    return CudaModel(weights)
