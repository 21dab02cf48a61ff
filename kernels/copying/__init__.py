"""The copy: its two workers, and the kernels that gather, convert and store for them."""
