"""A whole step of a Llama-like model as one call, which Numba compiles for this machine's processor.

Start at `step`. Its phases, from `linear` and `attention`, run on `thread_pool` and are built on `matmul` and `simd`.
A quantized model's linear layers are built on `strips`, `strip_matmul` and `integers` instead.
`encoder` is the same for BERT.

An int16 array holds bfloat16. No index is checked. A token's result never depends on the rest of its batch.
Constants are passed as NumPy scalars, because Numba would compile a function again for each literal.
"""
