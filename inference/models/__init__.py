"""The ways to run a model: the general path, and a fused one for each kind of device."""
