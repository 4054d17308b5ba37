"""The HTTP and websocket server: Daphne, with limits on bodies and on slow clients."""
