"""How a web process follows requests for its clients, and lets go of them."""
