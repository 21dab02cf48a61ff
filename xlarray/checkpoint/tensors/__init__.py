"""Lazy tensors. Each is a shape and a way to read any box of it, so one can be made of others."""
