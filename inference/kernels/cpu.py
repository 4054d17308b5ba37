import numba
import numpy as np
import torch
from torch import Tensor

from inference.batch import Batch
from inference.cache import LayerCache
from inference.kernels import attention, cpu_loops
from inference.kernels.attention import AttentionRule
from inference.kernels.cpu_matmul import PanelLinear
from inference.kernels.plain import Linear, TorchKernels
from inference.kernels.simd import LANES

PACKED_FOR_TOKENS = 16  # the batch size that oneDNN lays weights out for; the layout serves every size
NO_WINDOW = 2**62


def has_bfloat16_instructions() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())


class CpuKernels(TorchKernels):
    """Numba loops, with oneDNN's matrix products where the processor has bfloat16 instructions."""

    name = "CPU kernels"

    def __init__(self) -> None:
        self._threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)

    @staticmethod
    def supports(dtype: torch.dtype, head_size: int, *widths: int) -> bool:
        whole_vectors = head_size % (2 * LANES) == 0 and all(width % LANES == 0 for width in widths)
        return whole_vectors and dtype in (torch.float32, torch.bfloat16)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if weight.dtype == torch.bfloat16 and has_bfloat16_instructions():
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_TOKENS)
            multiply = torch.ops.mkldnn._linear_pointwise.default
            return lambda rows: multiply(rows, packed, bias, "none", [], "")
        if weight.dtype == torch.bfloat16 or torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
            return PanelLinear(weight, bias, self._threads)
        return super().linear(weight, bias)

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(update)
        cpu_loops.add_and_norm(_array(residual), _array(update), _array(weight), eps, _array(out))
        return out

    def gate(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
        cpu_loops.gate(_array(gate_up), _array(out))
        return out

    def rotate_and_store(self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: LayerCache, slots: Tensor) -> Tensor:
        tokens, all_heads, size = qkv.shape
        queries = qkv.new_empty(tokens, all_heads - 2 * cache.keys.shape[0], size)
        cpu_loops.rotate_and_store(*map(_array, (qkv, cos, sin, cache.keys, cache.values, slots, queries)))
        return queries

    def attend(self, queries: Tensor, cache: LayerCache, batch: Batch, rule: AttentionRule) -> Tensor:
        out = torch.empty_like(queries)
        if batch.single_lengths:
            if "order" not in batch.memo:
                batch.memo["order"] = self._balanced_order(batch.single_lengths)
            _, heads, size = queries.shape
            cpu_loops.single_attention(size, heads // cache.keys.shape[0])(
                *map(_array, (queries, cache.keys, cache.values, batch.single_blocks, batch.positions)),
                batch.memo["order"],
                rule.scale,
                rule.window or NO_WINDOW,
                _array(out),
            )
        attention.attend_chunks(queries, cache, batch, rule, out)
        return out

    def _balanced_order(self, lengths: list[int]) -> np.ndarray:
        """Each thread takes a run of neighbouring rows, so deal long and short sequences out evenly."""
        by_length = np.argsort(lengths)
        return np.concatenate([by_length[thread :: self._threads] for thread in range(self._threads)])


def _array(tensor: Tensor) -> np.ndarray:
    """The tensor's own memory. The loops index it flat, so anything but a contiguous tensor would be misread."""
    if not tensor.is_contiguous():
        raise ValueError("CPU kernels need contiguous tensors")
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
