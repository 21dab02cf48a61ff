"""Shards, and when and where the tasks that fill them run."""
