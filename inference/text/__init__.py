"""Text to tokens and back. Nothing here imports torch, so web processes can use it."""
