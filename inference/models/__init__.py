"""The two ways to run a model on a packed batch."""
