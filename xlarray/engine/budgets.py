"""How much work makes one block, for the jobs that are cut into blocks outside the planner.

Only speed and memory depend on these, never a result. They are read when a job starts, so a test
can shrink them to send a small array down the path of a large one.
"""

BYTES_PER_THREAD = 1 << 20
"""Waking a helper takes about as long as moving this many."""
RETILING_BYTES = 6 << 20
"""Of scratch memory, between two tilings that have little in common."""
BAND_BYTES = 64 << 20
"""Held for a band of a lazy array. This hides Python's share of it."""
BATCH_BYTES = 32 << 20
"""Of a file, mapped at once for the tensors that lie there."""
WINDOW_BYTES = 16 << 20
"""Spanned at a time by elements that lie far apart. All of that may become resident."""
BLOCK_BYTES = 512 << 10
"""Of a block that goes from stage to stage in cache."""
HASHED_BAND_BYTES = 8 << 20
SAVED_BAND_BYTES = 16 << 20
ELEMENTWISE_BYTES = 1 << 20
MEASURED_ELEMENTS = 1 << 15
"""NumPy's temporaries for this many stay in cache."""
WINDOW_ELEMENTS = 1 << 22
"""Of a convolution's windows, which are gathered for a product."""
WAITING_BYTES = 1 << 30
"""That earlier saves in the background may hold while another takes its copy."""
