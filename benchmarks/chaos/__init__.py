"""Sends mixed requests to a cluster while faults are injected, and then checks the README's four promises.

Run `python -m benchmarks.chaos --help` for the options.
"""
