"""transformers defines every model. These layers take the place of the few modules that need our kernels."""
