"""Reports on the stored requests: usage, metrics, and the dashboard's figures."""
