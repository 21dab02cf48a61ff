"""Modules are read from text, protos, JAX's objects and the files of a dump."""
