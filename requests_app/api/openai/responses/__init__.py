"""The Responses API's view of a request. It depends only on the stored pieces, so every reading of it is the same."""
