"""The Responses API. A response is built from the stored pieces alone, so every reading of it is the same."""
