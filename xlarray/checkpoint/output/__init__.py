"""Writing a checkpoint: the files that it is divided into, and the blocks that fill them."""
