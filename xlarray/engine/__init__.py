"""The engine copies a strided view into a strided view, and converts elements on the way.

LLVM is loaded when the first copy is prepared, not on import.
"""
