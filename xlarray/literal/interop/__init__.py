"""Sharing memory with NumPy, torch, DLPack and plain buffers, in both directions."""
