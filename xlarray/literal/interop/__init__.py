"""Sharing memory with NumPy, torch, JAX, DLPack and plain buffers, in both directions."""
