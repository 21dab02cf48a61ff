"""What each opcode's shapes must be. `check.py` is the vocabulary of the rules."""
