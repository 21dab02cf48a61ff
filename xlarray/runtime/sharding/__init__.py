"""Which device holds which box of an array."""
