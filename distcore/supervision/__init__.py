"""A rank's side of being watched: its progress, samples of its stack, and stop signals."""
