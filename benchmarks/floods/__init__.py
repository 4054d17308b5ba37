"""Floods a server from one ordinary key, and measures what the other users notice."""
