"""Kernels that Numba compiles for this machine's processor.

A whole step of a model is one call, which runs a table of ops on `thread_pool`. Start at `program`. The ops are in
`rows`, `linear`, `attention` and `recurrent`, and BERT's are in `encoder`. They are built on `simd`, and on two matrix
products: `matmul` for floats, and `strip_matmul` for quantized weights. `kernels` packs weights for those.

An int16 array holds bfloat16. No index is checked. A token's result never depends on the rest of its batch.
Constants are passed as NumPy scalars, because Numba would compile a function again for each literal.
"""
