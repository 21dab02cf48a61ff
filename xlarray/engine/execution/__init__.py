"""Binding plans and schedules to kernels, and running those on the driver."""
