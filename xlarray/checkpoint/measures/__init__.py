"""Measures of the values of tensors: fingerprints, differences and their summaries."""
