"""Mixed requests through faults, then an audit of the four promises: `python -m benchmarks.chaos --help`."""
