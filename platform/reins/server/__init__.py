"""The HTTP and websocket server: Daphne, with limits on bodies and on slow clients.

Neither Daphne nor Twisted has back-pressure, and both take in a whole body before Django sees it.
"""
