"""Other libraries' kernels, as contenders."""
