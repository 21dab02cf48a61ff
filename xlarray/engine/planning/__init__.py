"""From two views to a plan: loop nests, converters and block sizes. No data is seen."""
