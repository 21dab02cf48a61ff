"""What each opcode computes, on NumPy arrays."""
