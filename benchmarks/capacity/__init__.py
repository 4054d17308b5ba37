"""What one web process and one engine hold, and at what cost: `python -m benchmarks.capacity --help`."""
