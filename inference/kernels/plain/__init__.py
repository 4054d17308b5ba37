"""Every kernel in plain torch, for any device. They are the reference that the quick ones are checked against."""
