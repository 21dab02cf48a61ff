"""Holds what is known about models: the role of each tensor, attention heads, and configs."""
