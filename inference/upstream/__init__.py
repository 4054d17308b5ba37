"""An engine that forwards to another inference server. It renders, tokenizes and parses as the local one does."""
