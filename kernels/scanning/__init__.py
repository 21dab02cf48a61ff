"""Kernels that read a block and keep only a summary of it."""
