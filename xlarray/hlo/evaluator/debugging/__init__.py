"""`xlarray hlo run` uses these to match arguments by name, find a NaN and compare results."""
