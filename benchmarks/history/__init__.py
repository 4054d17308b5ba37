"""How the web process answers with a million records behind it."""
