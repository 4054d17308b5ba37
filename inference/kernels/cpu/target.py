"""What the kernels are compiled for. Numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another processor."""

import hashlib
from pathlib import Path

from numba import config, njit
from numba.core.codegen import get_host_cpu_features

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

HAS_AVX512 = "+avx512f" in _FEATURES
HAS_BFLOAT16 = HAS_AVX512 and "+avx512bf16" in _FEATURES
NAME = "AVX-512 BF16" if HAS_BFLOAT16 else "AVX-512" if HAS_AVX512 else "AVX2" if "+avx2" in _FEATURES else "portable"

# Numba's cache notices a change only in an entry point's own file or closure, so each one closes over this.
SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()

# Without Numba's runtime nothing can be allocated, and threads do not contend for reference counts.
_SHARED = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
inner = njit(**_SHARED, no_cpython_wrapper=True)
reordered = njit(**_SHARED, no_cpython_wrapper=True, fastmath={"reassoc"})  # its sums may be vectorized
entry = njit(**_SHARED, nogil=True, cache=True)
