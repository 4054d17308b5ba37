"""A whole step of a Llama-like model as one compiled call. Numba builds it for the processor that it finds.

An int16 array holds bfloat16. No index is checked. A token's result never depends on the rest of its step.
Constants are passed as NumPy scalars, since Numba would compile a function again for each literal.
"""
