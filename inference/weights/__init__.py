"""Where weights come from. Each format is a `WeightSource`, which gives tensors by their names in transformers."""
