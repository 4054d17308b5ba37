"""Measurements and the chaos run. Each starts its own servers, in temporary folders."""
