"""MX and NVFP4 on Blackwell's block-scaled tensor cores, which take values and scales as they are stored."""
