"""The engine backend that runs a model in this process."""
