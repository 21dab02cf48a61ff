"""A reference evaluator for HLO: exact semantics and plain code come before speed.

`preparation` turns each computation into a program of kernels, by the table in `rules`.
"""
