"""Opens the checkpoints that are folders."""
