"""Bind plans and schedules to kernels, and run those on the driver."""
