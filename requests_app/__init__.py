"""The Django app that admits, stores, streams and controls requests."""
