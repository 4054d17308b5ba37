"""Settings, URLs and processes: what turns the application into a running server."""
