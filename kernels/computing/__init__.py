"""Kernels that work on lists of addresses: arithmetic, gathering and scattering."""
