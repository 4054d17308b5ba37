"""The tensor operations that a step is made of."""
