"""The Hopper loop for 4-bit weights. They are the tensor cores' first operand, which those take from registers.

One warpgroup loads a ring of stages. Two groups of warps each decode half of a tile's outputs, a part of a turn at a
time, while the part before it is multiplied. Sums are [outputs, rows].
"""
