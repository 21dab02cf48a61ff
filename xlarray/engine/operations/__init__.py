"""The jobs that are more than a copy: hashing, comparing, quantising and the like."""
