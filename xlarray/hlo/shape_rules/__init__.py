"""These rules say what each opcode's shapes must be, using the comparisons in `check.py`."""
