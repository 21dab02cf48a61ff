"""These modules compute each opcode on NumPy arrays."""
