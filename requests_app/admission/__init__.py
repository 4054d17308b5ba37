"""From a body as a client sent it, to a draft that is sure to run, or to a recorded refusal."""
