"""Sums over the record: usage, metrics, and what the dashboard shows."""
