"""LoRA adapters for the CPU's runner. Steps that have any run a second program, with an op after each product."""

from collections.abc import Callable, Mapping

from numpy import ndarray

from inference.kernels.adapters import LowRank
from inference.kernels.cpu import adapters
from inference.kernels.cpu.kernels import Packed
from inference.kernels.cpu.program import Op, Program
from inference.kernels.cpu.thread_pool import shared_pool
from inference.layers.model import Model
from inference.runners.cpu.lowering import NOT_STAGED, AdapterOps, Lowered
from inference.scheduler.metadata import adapters_of
from inference.scheduler.plan import Plan
from inference.scheduler.sequence import Adapter


class CpuAdapters:
    def __init__(self, model: Model) -> None:
        self._sites, self._dtype, self.shapes = model.sites, model.kernels.dtype, model.sites.shapes
        self._is_used = False

    def allocate(self, tokens: int, lower: Callable[[AdapterOps], Lowered]) -> None:
        """The runner has new buffers, for which `lower` makes a program."""
        self._tokens, self._lower = tokens, lower
        if self._is_used:
            self._build()

    def pack(self, pairs: Mapping[str, LowRank]) -> Adapter:
        rows = NOT_STAGED.floats
        Program([self._new_ops(1).op(range(1), rows, rows, False)])  # so that no step waits for the compiler
        columns = [run.product.packed.columns for run in self._sites.runs]
        table, weights = adapters.pack(self._sites.place(pairs), columns, self._dtype)
        return Adapter(table.ctypes.data, (table, weights))

    def add(self, packed: Adapter) -> Adapter:
        if not self._is_used:
            self._build()
            self._is_used = True
        return packed

    def program_for(self, plan: Plan, sampled: ndarray) -> Lowered | None:
        """None if no token of the plan has an adapter."""
        if not (self._is_used and (addresses := adapters_of(plan)).any()):
            return None
        self._adapting.assign(addresses, sampled)
        return self._lowered

    def _new_ops(self, tokens: int) -> adapters.Adapting:
        widest = max(inputs for _, inputs in self.shapes.values())
        return adapters.Adapting(shared_pool().threads, tokens, widest, self._dtype)

    def _build(self) -> None:
        self._adapting = self._new_ops(self._tokens)
        segments = {id(site.run.product.packed): site.segments for site in self._sites.by_handle.values()}

        def ops(packed: Packed, x: ndarray, out: ndarray, is_sampled: bool) -> list[Op]:
            return [self._adapting.op(segments[id(packed)], x, out, is_sampled)] if id(packed) in segments else []

        self._lowered = self._lower(ops)
