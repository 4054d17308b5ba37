"""The engine backend that forwards to another inference server. It processes output as the local one does."""
