"""Size limits for the jobs that are cut into blocks outside the planner.

Only speed and memory depend on these, never a result. They are read when a job starts, so a test
can shrink them to send a small array down the path of a large one.
"""

BYTES_PER_THREAD = 1 << 20
"""Waking a helper thread takes about as long as moving this many bytes."""
RETILING_BYTES = 6 << 20
"""A copy between two tilings that have little in common uses this much scratch memory."""
BAND_BYTES = 64 << 20
"""One band of a lazy array holds this much memory, which is enough to hide Python's overhead."""
BATCH_BYTES = 32 << 20
"""This much of a file is mapped at once, for all the tensors that lie there."""
WINDOW_BYTES = 16 << 20
"""One read of scattered elements spans at most this much, all of which may become resident."""
BLOCK_BYTES = 512 << 10
"""A block of this size stays in cache as it goes from stage to stage."""
HASHED_BAND_BYTES = 8 << 20
SAVED_BAND_BYTES = 16 << 20
ELEMENTWISE_BYTES = 1 << 20
MEASURED_ELEMENTS = 1 << 15
"""NumPy's temporaries for this many elements stay in cache."""
WINDOW_ELEMENTS = 1 << 22
"""A convolution gathers this many elements of its windows for one matrix product."""
WAITING_BYTES = 1 << 30
"""Earlier background saves may hold this much memory while a new save takes its copy."""
