"""Decides which tokens each step computes, and which KV blocks hold them. Nothing here imports torch."""
