"""How the kernels are compiled. Numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can choose another processor."""

import hashlib
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

from numba import cfunc, config, njit, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import overload

log = logging.getLogger(__name__)

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

HAS_AVX512 = "+avx512f" in _FEATURES
HAS_AVX2 = HAS_AVX512 or "+avx2" in _FEATURES
HAS_BFLOAT16 = HAS_AVX512 and "+avx512bf16" in _FEATURES
NAME = "AVX-512 BF16" if HAS_BFLOAT16 else "AVX-512" if HAS_AVX512 else "AVX2" if HAS_AVX2 else "portable"

HAS_FLOAT16 = HAS_AVX512 or "+f16c" in _FEATURES  # the conversion to float32
HAS_AVX512_BYTES = HAS_AVX512 and "+avx512bw" in _FEATURES
HAS_VNNI = "+avx512vnni" in _FEATURES if HAS_AVX512_BYTES else "+avxvnni" in _FEATURES
INTEGER_NAME = ("AVX-512" if HAS_AVX512_BYTES else "AVX2" if HAS_AVX2 else "portable") + " VNNI" * HAS_VNNI

SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()

# Numba's runtime is off, so that threads do not contend for reference counts. A kernel therefore cannot allocate.
_SHARED = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
inner = njit(**_SHARED, no_cpython_wrapper=True)  # for a function that only other kernels call
inlined = njit(**_SHARED, no_cpython_wrapper=True, forceinline=True)
reordered = njit(**_SHARED, no_cpython_wrapper=True, fastmath={"reassoc"})  # lets LLVM vectorize a sum


def by_type(kernels: dict[type, Any]) -> Any:
    """Makes a kernel of one of these functions, by the class of its first argument. Only the one in use is compiled."""

    def kernel(first: Any, *others: Any) -> Any:
        raise NotImplementedError("only another kernel can call it")

    @overload(kernel, jit_options=_SHARED, strict=False)
    def choose(first: Any, *others: Any) -> Any:
        return kernels[first.instance_class]

    return kernel


def entry(function: Any, nogil: bool = True) -> Any:
    """Compiles a kernel that Python calls."""
    return _cached(function, "", partial(njit, **_SHARED, nogil=nogil))


def compile_callable(function: Any, arguments: tuple[Any, ...], variant: Any = None) -> Any:
    """Compiles a function that kernels call by its `address`, so that they need not be compiled together.

    arguments: their Numba types. `variant` tells apart the closures of one function.
    """
    options = _SHARED | {"no_cfunc_wrapper": False}
    return _cached(function, repr((arguments, variant)), partial(cfunc, types.void(*arguments), **options))


def _cached(function: Any, variant: str, compiler: Callable[..., Any]) -> Any:
    """Keeps the compiled function on disk, if that is possible."""
    # Numba notices a change only in the function's own file, so the cache file's name includes a hash of all of them.
    renamed = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    renamed.__qualname__ += f"_{hashlib.sha256((SOURCES + variant).encode()).hexdigest()[:16]}"
    try:
        return compiler(cache=True)(renamed)
    except RuntimeError as error:  # Numba can write neither beside this file nor in the user's cache folder
        log.warning("A kernel is compiled at each start; set NUMBA_CACHE_DIR to a writable folder (%s)", error)
        return compiler()(renamed)


# A kernel of microseconds keeps the GIL, because getting it back from another thread can take milliseconds.
brief_entry = partial(entry, nogil=False)
