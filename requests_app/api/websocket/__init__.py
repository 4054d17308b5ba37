"""/ws/v1/generate: many requests at once on one socket."""
