"""Lowering turns a ready graph into a schedule of kernel calls. These modules load LLVM.

A job is cut into blocks that stay in cache. Blocks of one shape get their steps together, as rows
of arrays, so no Python runs for a block: neither when the schedule is written nor when it is run.
"""
