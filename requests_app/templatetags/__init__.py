"""Django looks here for the tags that templates load."""
