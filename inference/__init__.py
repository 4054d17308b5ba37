"""Tokens in, tokens out. Nothing here imports Django."""
