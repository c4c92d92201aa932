"""Kernels that do the work of both a transport and the experts."""
