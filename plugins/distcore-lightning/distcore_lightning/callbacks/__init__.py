"""The callbacks that distcore adds to a Trainer, and what they keep in its checkpoints."""
