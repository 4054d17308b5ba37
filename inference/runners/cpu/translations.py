"""What each of torch's operators, and each of ours, adds to the graph. See `tracing` for ids and refs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from inference.kernels.cpu.kernels import CpuKernels, Packed
from inference.kernels.cpu.memory import round_up
from inference.kernels.cpu.recurrent import Convolve, Scan
from inference.kernels.cpu.rows import Code
from inference.kernels.cpu.simd import LANES
from inference.kernels.interface import ConvolutionSpec, ScanSpec
from inference.kernels.quantized import GROUP
from inference.layers import ops
from inference.layers.model import Model
from inference.runners.cpu.constants import Derivations
from inference.runners.cpu.graph import ATTENTION, CONVOLUTION, LOOK_UP, PRODUCT, SCAN, Graph, UntraceableError
from inference.runners.cpu.tracing import TOKENS, Tracer, Translation
from inference.scheduler.media import MARKS


def trace(model: Model, weights: Derivations) -> tuple[Graph, ndarray]:
    """Returns the graph, and the refs of the logits."""
    routers = CpuKernels(torch.float32)  # packs the matrices that stay in transformers' modules
    products: dict[str, Translation] = {
        "mm": lambda tracer, x, weight: _constant_product(tracer, routers, None, x, weight),
        "addmm": lambda tracer, bias, x, weight: _constant_product(tracer, routers, bias, x, weight),
    }
    tracer = Tracer(TRANSLATIONS | products, model.attention, weights)
    # In inference mode, torch would hand over composite operators whole, and there are many more of those.
    with torch.inference_mode(False), torch.no_grad():
        tokens, positions = tracer.input(Code.TOKEN), tracer.input(Code.POSITION)
        with _with_images(tracer, model), tracer:
            logits = model.logits(model.hidden_states(tokens, positions, lambda queries, keys, values: queries))
    return tracer.graph, tracer.graph.as_row(tracer.row(logits))


def _with_images(tracer: Tracer, model: Model) -> AbstractContextManager[None]:
    if not (images := model.images):
        return nullcontext()
    return images.given(tracer.given("marks", MARKS, torch.int64), tracer.given("images", images.width, torch.float32))


def _multiply(tracer: Tracer, packed: Packed, x: Tensor) -> ndarray:
    graph, refs = tracer.graph, tracer.row(x)
    staged = graph.add(Code.STAGE, [graph.in_runs(refs, len(refs))], 1, packed, width=len(refs))
    return tracer.by_token(graph.add(PRODUCT, [staged], packed.padded_outputs, packed)[packed.columns])


def _linear(tracer: Tracer, x: Tensor, handle: Tensor, outputs: int, dtype: torch.dtype) -> Any:
    return torch.zeros(TOKENS, outputs, dtype=dtype), _multiply(tracer, ops.product_of(handle).packed, x)


def _constant_product(tracer: Tracer, kernels: CpuKernels, bias: Tensor | None, x: Tensor, weight: Tensor) -> ndarray:
    if tracer.is_traced(weight) or tracer.is_traced(bias) or (bias is not None and bias.dim() != 1):
        raise UntraceableError("a product of two activations")
    packed = kernels.pack((weight.detach().T,), bias).packed
    tracer.derivations.follow((weight, bias), lambda: kernels.repack(packed, (weight.detach().T,), bias))
    return _multiply(tracer, packed, x)


def _grouped_linear(tracer: Tracer, x: Tensor, chosen: Tensor, handle: Tensor, outputs: int, is_routed: bool) -> Any:
    graph, packed, top = tracer.graph, ops.product_of(handle).packed, chosen.shape[1]
    operands = [graph.as_row(tracer.row(each)) for each in (x, chosen)]
    refs = graph.add(PRODUCT, operands, top * packed.padded_outputs, packed).reshape(top, -1)[:, packed.columns]
    return torch.zeros(TOKENS, top, outputs), tracer.by_token(refs.ravel())


def _look_up(tracer: Tracer, rows: Tensor, handle: Tensor, width: int, dtype: torch.dtype) -> Any:
    graph, packed = tracer.graph, ops.product_of(handle).packed
    refs = graph.add(LOOK_UP, [graph.as_row(tracer.row(rows))], round_up(width, GROUP), packed)
    return torch.zeros(TOKENS, width, dtype=dtype), tracer.by_token(refs[:width])


def _attend(tracer: Tracer, queries: Tensor, keys: Tensor, values: Tensor) -> Any:
    graph, (layer, spec), size = tracer.graph, next(tracer.layers), values.shape[2]
    operands = [graph.as_row(tracer.row(each)) for each in (queries, *(keys, values) * (spec.shares is None))]
    refs = graph.add(ATTENTION, operands, spec.heads * round_up(size, LANES), layer).reshape(spec.heads, -1)
    return torch.zeros(TOKENS, spec.heads, size), tracer.by_token(refs[:, :size].ravel())


def _convolve(tracer: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    graph, spec, offset = tracer.graph, ConvolutionSpec(*weight.shape), tracer.state_offset
    taps, tracer.state_offset = _taps(weight, bias), offset + spec.elements
    tracer.derivations.follow((weight, bias), lambda: taps.copy_(_taps(weight, bias)))
    refs = graph.add(CONVOLUTION, [graph.as_row(tracer.row(x))], taps.shape[1], (Convolve, offset, taps.numpy()))
    return torch.zeros(x.shape), tracer.by_token(refs[: spec.channels])


def _taps(weight: Tensor, bias: Tensor | None) -> Tensor:
    taps = torch.cat((weight.T, (torch.zeros(len(weight)) if bias is None else bias)[None])).detach().float()
    return F.pad(taps, (0, -len(weight) % LANES)).contiguous()


def _scan(tracer: Tracer, queries: Tensor, keys: Tensor, values: Tensor, *others: Any) -> Any:
    graph, spec, offset = tracer.graph, ScanSpec(*keys.shape[1:], *values.shape[1:]), tracer.state_offset
    (*factors, is_delta), tracer.state_offset = others, offset + spec.elements
    operands = [graph.as_row(tracer.row(each)) for each in (queries, keys, values, *factors)]
    size, detail = spec.heads * round_up(spec.value_size, LANES), (Scan, offset, tuple(spec), int(is_delta))
    refs = graph.add(SCAN, operands, size, detail).reshape(spec.heads, -1)
    return torch.zeros(values.shape), tracer.by_token(refs[:, : spec.value_size].ravel())


def _elementwise(function: Callable[..., ndarray]) -> Translation:
    """`function` takes the graph, and then the refs of the operator's positional arguments."""
    return lambda tracer, *operands: tracer.elementwise(operands, partial(function, tracer.graph))


def _instruction(code: Code) -> Translation:
    return _elementwise(lambda graph, *operands: graph.map(code, *operands))


def _power(graph: Graph, x: ndarray, exponent: Any) -> ndarray:
    if not isinstance(x, ndarray) or isinstance(exponent, ndarray) or exponent not in (-0.5, 2, 3):
        raise UntraceableError("a power other than a square, a cube or the inverse of a root")
    return graph.map(Code.RSQRT, x) if exponent < 0 else graph.map(Code.MULTIPLY, *[x] * int(exponent))


def _gelu(tracer: Tracer, x: Tensor, approximate: str = "none") -> ndarray:
    return _instruction(Code.GELU if approximate == "none" else Code.GELU_TANH)(tracer, x)


def _clamp(tracer: Tracer, x: Tensor, low: Any = None, high: Any = None) -> ndarray:
    return _instruction(Code.CLAMP)(tracer, x, -np.inf if low is None else low, np.inf if high is None else high)


def _convert(tracer: Tracer, x: Tensor, dtype: torch.dtype | None = None, **layout: Any) -> ndarray:
    if dtype == torch.bool:
        return _instruction(Code.IF_ZERO)(tracer, x, 0, 1)
    if x.is_floating_point() and dtype and not dtype.is_floating_point:
        raise UntraceableError("a conversion to integers")
    return tracer.ids(x)


def _negate(tracer: Tracer, x: Tensor) -> ndarray:
    if x.dtype != torch.bool:
        raise UntraceableError("the bits of an integer")
    return _instruction(Code.IF_ZERO)(tracer, x, 1, 0)


def _outer_product(tracer: Tracer, left: Tensor, right: Tensor) -> ndarray:
    """Some releases of transformers multiply RoPE's frequencies by the positions in this way."""
    if left.shape[2] != 1:
        raise UntraceableError("a batch of matrix products")
    return TRANSLATIONS["mul"](tracer, left, right)


def _only_dim(dims: list[int] | None) -> int:
    if not dims or len(dims) > 1:
        raise UntraceableError("a sum over several dimensions")
    return dims[0]


def _sum(tracer: Tracer, x: Tensor, dims: list[int] | None, keepdim: bool = False, dtype: Any = None) -> ndarray:
    return tracer.along(tracer.ids(x), _only_dim(dims), 1, tracer.graph.sum)


def _mean(tracer: Tracer, x: Tensor, dims: list[int] | None, keepdim: bool = False, dtype: Any = None) -> ndarray:
    return tracer.along(tracer.ids(x), _only_dim(dims), 1, partial(_means, tracer.graph))


def _means(graph: Graph, x: ndarray, width: int) -> ndarray:
    return graph.multiply(graph.sum(x, width), 1 / width)


def _softmax(tracer: Tracer, x: Tensor, dim: int, to_float: bool) -> ndarray:
    def softmax(refs: ndarray, width: int) -> ndarray:
        graph = tracer.graph
        powers = graph.map(Code.EXP, refs, graph.reduce(Code.MAX, refs, width).repeat(width))
        return graph.map(Code.DIVIDE, powers, graph.sum(powers, width).repeat(width))

    return tracer.along(tracer.ids(x), dim, x.shape[dim], softmax)


def _layer_norm(tracer: Tracer, x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    def normalize(refs: ndarray, width: int) -> ndarray:
        centered = graph.plus(refs, _means(graph, refs, width).repeat(width), -1)
        variances = _means(graph, graph.multiply(centered, centered), width)
        return graph.multiply(centered, graph.map(Code.RSQRT, graph.plus(variances, eps)).repeat(width))

    graph = tracer.graph
    normed = tracer.along(tracer.ids(x), -1, _only_dim(shape), normalize)
    out = _instruction(Code.MULTIPLY_ADD)(tracer, normed, 1 if weight is None else weight, 0 if bias is None else bias)
    return out, out[..., :1], out[..., :1]  # only a gradient would read the mean and the deviation


def _top(tracer: Tracer, x: Tensor, count: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    def choose(refs: ndarray, width: int) -> ndarray:
        tracer.graph.choices.append(tracer.graph.reduce(Code.TOP, refs, width, count))
        return tracer.graph.choices[-1]

    if not largest:
        raise UntraceableError("the smallest few of some numbers")
    indexes = tracer.along(tracer.ids(x), dim, count, choose)
    return _gather(tracer, x, dim, indexes), indexes


def _gather(tracer: Tracer, x: Tensor, dim: int, indexes: Any) -> ndarray:
    graph, length = tracer.graph, x.shape[dim]
    firsts = tracer.along(tracer.ids(x), dim, 1, lambda refs, width: graph.in_runs(refs, width)[::width])
    return tracer.elementwise([firsts, indexes, length - 1], partial(graph.map, Code.TAKE, detail=1))


def _embedding(tracer: Tracer, table: Tensor, indexes: Tensor, *options: Any) -> ndarray:
    """Rows of a constant."""
    if tracer.is_traced(table):
        raise UntraceableError("an index into the tokens")
    graph, width = tracer.graph, table[0].numel()
    first_row = graph.constant(table.detach().float().numpy(), width)

    def take(refs: ndarray, _: int) -> ndarray:
        return graph.map(Code.TAKE, np.tile(first_row, len(refs)), refs.repeat(width), len(table) - 1, detail=width)

    return tracer.along(tracer.ids(indexes)[..., None], -1, width, take)


def _index(tracer: Tracer, x: Tensor, indexes: list[Any]) -> ndarray:
    if not any(map(tracer.is_traced, indexes)):
        return torch.ops.aten.index(torch.from_numpy(tracer.ids(x)), indexes).numpy()
    if len(indexes) > 1 or indexes[0].dtype == torch.bool:
        raise UntraceableError("a mask, or several indexes, that depend on the tokens")
    return _embedding(tracer, x, indexes[0])


def _scatter(tracer: Tracer, x: Tensor, dim: int, indexes: Tensor, source: Any) -> ndarray:
    places, out = torch.arange(x.shape[dim]).view(-1, *[1] * (x.dim() - 1 - dim % x.dim())), x
    for at in range(indexes.shape[dim]):
        value = source.narrow(dim, at, 1) if isinstance(source, Tensor) else source
        distances = TRANSLATIONS["sub"](tracer, indexes.narrow(dim, at, 1), places)
        out = _instruction(Code.IF_ZERO)(tracer, distances, value, out)
    return out  # type: ignore[return-value]


def _rearranged(function: Callable[..., Tensor]) -> Translation:
    """For an operator that only moves the elements of its first argument, and so can move their ids."""

    def translate(tracer: Tracer, source: Any, *others: Any) -> ndarray:
        if any(map(tracer.is_traced, others)):
            raise UntraceableError("an index that depends on the tokens")
        if isinstance(source, Tensor):
            return function(torch.from_numpy(tracer.ids(source)), *others).numpy()
        return function([torch.from_numpy(tracer.ids(each)) for each in source if each.numel()], *others).numpy()

    return translate


_INSTRUCTIONS = "silu", "sigmoid", "tanh", "rsqrt", "cos", "sin", "log", "floor"
# By the operator's name. One that works in place has the same translation.
TRANSLATIONS: dict[str, Translation] = {
    "linear": _linear,
    "grouped_linear": _grouped_linear,
    "look_up": _look_up,
    "attend": _attend,
    "convolve": _convolve,
    "scan": _scan,
    **{name: _instruction(Code[name.upper()]) for name in _INSTRUCTIONS},
    **{name: _rearranged(getattr(torch.ops.aten, name)) for name in ("cat", "stack", "index_select", "repeat", "flip")},
    "add": _elementwise(Graph.plus),
    "sub": _elementwise(lambda graph, left, right: graph.plus(left, right, -1)),
    "mul": _elementwise(Graph.multiply),
    "neg": _elementwise(lambda graph, x: graph.multiply(x, -1)),
    "div": _instruction(Code.DIVIDE),
    "pow": _elementwise(_power),
    "gelu": _gelu,
    "softplus": lambda tracer, x: _instruction(Code.SOFTPLUS)(tracer, x),
    "relu": lambda tracer, x: _clamp(tracer, x, 0),
    "clamp": _clamp,
    "bitwise_not": _negate,
    "masked_fill": _elementwise(lambda graph, x, mask, value: graph.map(Code.IF_ZERO, mask, x, value)),
    "where": _elementwise(lambda graph, mask, x, other: graph.map(Code.IF_ZERO, mask, other, x)),
    "clone": _convert,
    "_to_copy": _convert,
    "copy": lambda tracer, target, x: np.broadcast_to(_convert(tracer, x, target.dtype), target.shape),
    "bmm": _outer_product,
    "sum": _sum,
    "mean": _mean,
    "_softmax": _softmax,
    "native_layer_norm": _layer_norm,
    "topk": _top,
    "gather": _gather,
    "embedding": _embedding,
    "index": _index,
    "scatter": _scatter,
}
