"""An engine process: the model loop on the main thread, and a worker that keeps the record beside it."""
