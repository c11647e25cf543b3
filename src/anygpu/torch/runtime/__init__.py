"""The device itself: its memory, streams and random numbers, and the module `torch.anygpu`."""
