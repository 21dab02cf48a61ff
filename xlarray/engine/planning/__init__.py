"""Planning turns two views into loop nests, converters and block sizes. It sees no data."""
