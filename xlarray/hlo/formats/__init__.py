"""Where modules come from: text, protos, JAX's objects, and the files of a dump."""
