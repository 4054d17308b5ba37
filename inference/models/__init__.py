"""Model runners: a general one for any transformers model, and a fused one for each kind of device."""
