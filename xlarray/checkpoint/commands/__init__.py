"""The public functions. Each opens a checkpoint, passes it through steps, and writes or reports."""
