"""The fused path on a CPU, where calling a model's modules one by one would take longer than their arithmetic.

At load, `tracing` runs the model once, and records what it does to a token as a `graph`, with `translations` for
torch's operators. `lowering` turns that into a program of the kernels' ops, which `runner` runs in one call a step.

The kernels are Numba's, because users may have no C++ compiler. No op belongs to one family of models.
"""
