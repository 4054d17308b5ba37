"""The database backend and the channel layers."""
