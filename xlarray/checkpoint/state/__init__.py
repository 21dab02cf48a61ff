"""A program's state as a tree: its record, its kinds of array, and saving and restoring it."""
