"""Turns a parsed call into queued rows, or into a recorded refusal. Nothing here knows a wire format."""
