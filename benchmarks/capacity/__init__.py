"""What one web process and one engine can carry, and at what cost: `python -m benchmarks.capacity --help`."""
