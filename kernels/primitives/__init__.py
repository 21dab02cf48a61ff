"""What kernels are written with: vectors, raw memory, records, loops and rounding."""
