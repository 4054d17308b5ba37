"""The calls of `from reins import LLM`, as the process that hosts a script's engine serves them."""
