"""An engine process: the model loop on the main thread, and beside it a worker that writes to the database."""
