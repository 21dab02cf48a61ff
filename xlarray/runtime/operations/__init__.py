"""Making an array, copying it to the caller, and hashing it."""
