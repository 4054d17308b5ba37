"""Starts real `reins` processes for tests in any folder, and talks to them over real sockets."""
