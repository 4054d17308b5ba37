"""The plain data that goes into an engine and comes out of it. Nothing here imports torch."""
