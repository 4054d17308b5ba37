"""Throughput: the bare engine, the whole stack, and other servers."""
