"""Quantized products through `humming-kernels`, which compiles a CUDA kernel for each matrix shape and batch size."""

import json
from bisect import bisect_left
from typing import Any

import torch
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

from inference.kernels.cuda.routing import Router
from inference.kernels.quantized import QuantizedMatrix

# The batch sizes that get a kernel of their own, in tokens for each expert. The last serves any larger batch too.
TOKENS = (16, 32, 64, 128, 256, 1024, 4096)
TOKENS_OF_EXPERTS = (0.125, 2, 12, 48, 256)
ROW_MULTIPLE, COLUMN_MULTIPLE = 256, 128


def weight_config(matrix: QuantizedMatrix, experts: int = 1) -> dict[str, Any] | None:
    """Humming's name for the matrix's type, if it can take the matrix."""
    if matrix.shape[0] // experts % 8 or matrix.shape[1] % 32:
        return None
    if matrix.levels == "fp4":
        return {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
    group = 0 if matrix.scales.shape[1] == 1 else matrix.group
    if matrix.bits not in (4, 8) or matrix.levels == "iq4" or group not in (0, 32, 64, 128):
        return None
    if matrix.minimums is None:
        return {"dtype": "float8e4m3" if matrix.levels else f"uint{matrix.bits}", "group_size": group}
    # It subtracts a zero point before it scales, which cannot give a minimum where the scale is tiny or 0.
    if not (matrix.minimums.abs() <= 2**12 * matrix.scales.abs()).all():
        return None
    return {"dtype": f"uint{matrix.bits}", "group_size": group, "has_zero_point": True, "is_fp_zero_point": True}


class _Packed:
    def __init__(
        self, matrix: QuantizedMatrix, config: dict[str, Any], bias: Tensor | None, dtype: torch.dtype, experts: int = 0
    ) -> None:
        codes = matrix.codes if matrix.bits == 8 else matrix.codes[:, ::2] | (matrix.codes[:, 1::2] << 4)
        scales = matrix.scales.to(torch.float8_e8m0fnu if matrix.levels == "fp4" else dtype)
        tensors = {"weight": codes.contiguous().view(torch.int32), "weight_scale": scales}
        if matrix.minimums is not None:
            tensors["zero_point"] = (matrix.minimums / matrix.scales).nan_to_num_(0).to(dtype)
        with codes.device:
            self._layer = HummingLayer(
                shape_n=len(codes) // max(1, experts),
                shape_k=matrix.shape[1],
                weight_config=dict(config),
                pad_n_to_multiple=ROW_MULTIPLE,
                pad_k_to_multiple=COLUMN_MULTIPLE,
                num_experts=experts or None,
                has_bias=bias is not None,
                torch_dtype=dtype,
            )
        tensors = {name: each.unflatten(0, (experts, -1)) if experts else each for name, each in tensors.items()}
        self._layer.load_from_tensors(tensors if bias is None else tensors | {"bias": bias})
        self._layer.transform()
        kind = "indexed" if experts else "dense"
        self._sizes = [max(1, int(each * experts)) for each in TOKENS_OF_EXPERTS] if experts else list(TOKENS)
        tiles = [get_heuristics_config(self._layer.humming_config, size, gemm_type=kind) for size in self._sizes]
        self._compute = json.dumps({"gemm_type": kind})
        self._tiles = [(tile["block_shape"][0], json.dumps(tile)) for tile in tiles]
        # This compiles them all in parallel. Compiling one at its first use would stop every stream.
        ranges = json.dumps([(0, size, tile) for size, tile in zip(self._sizes, tiles, strict=True)])
        HummingKernel.prepare_kernels(self._layer.humming_config.to_str(), self._compute, ranges)

    def _tile_for(self, rows: int) -> tuple[int, str]:
        """Its tokens, and its settings."""
        return self._tiles[min(bisect_left(self._sizes, rows), len(self._sizes) - 1)]


class HummingProduct(_Packed):
    def multiply(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        _, tile = self._tile_for(len(inputs))
        return self._layer.forward(inputs, compute_config=self._compute, tuning_config=tile).to(dtype)

    def look_up(self, rows: Tensor) -> Tensor:
        raise TypeError("Humming's layout is never used for embeddings")


class HummingExperts(_Packed):
    def __init__(
        self,
        matrix: QuantizedMatrix,
        config: dict[str, Any],
        bias: Tensor | None,
        dtype: torch.dtype,
        experts: int,
        router: Router,
    ) -> None:
        super().__init__(matrix, config, bias, dtype, experts)
        self._experts, self._router = experts, router

    def multiply(self, inputs: Tensor, chosen: Tensor, is_routed: bool) -> Tensor:
        tokens, tile = self._tile_for(chosen.numel())
        routes = self._router.route(chosen, self._experts, tokens, is_routed)
        out = self._layer.forward(
            inputs.flatten(0, 1),
            sorted_ids=routes.pairs,
            expert_ids=routes.experts,
            num_tokens_padded=routes.used,
            top_k=chosen.shape[1] // inputs.shape[1],
            compute_config=self._compute,
            tuning_config=tile,
        )
        return out.unflatten(0, chosen.shape)
