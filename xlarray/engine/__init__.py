"""The one operation: copy a strided view into a strided view, converting on the way.

LLVM is loaded when the first copy is prepared, not on import.
"""
