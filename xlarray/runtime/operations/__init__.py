"""Making an array, copying it to the caller, hashing it, and using it in a lazy one."""
