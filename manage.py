#!/usr/bin/env python
"""The same command as `reins`."""

from reins.cli import main

if __name__ == "__main__":
    main()
