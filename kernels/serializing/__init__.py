"""Kernels for the bytes of files and protos."""
