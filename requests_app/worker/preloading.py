"""What the warm parent of engines imports. It needs no settings, so it imports nothing else of this application."""


def preload() -> None:
    from inference.local.preloading import preload  # not at the top, where importing this file would import torch

    preload()
