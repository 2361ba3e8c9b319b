"""Compiled kernels for the host."""
