"""The HTTP and websocket API, with one package for each protocol."""
