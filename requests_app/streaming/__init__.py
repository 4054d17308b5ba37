"""How a web process delivers committed output to its clients, and aborts the requests of those that leave."""
