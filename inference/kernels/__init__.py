"""The operations of a model step: in plain torch here, in Numba in `cpu`, and in Triton in `cuda`."""
