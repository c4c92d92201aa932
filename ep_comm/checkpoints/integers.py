"""Integers of up to 8 bits, packed into 32-bit words. Other widths than 4 and 8 are widened, which loses nothing."""

from collections.abc import Sequence
from fractions import Fraction

import torch
from torch.nn import functional

from ep_comm.checkpoints.linear import Linear
from ep_comm.data.weights import WeightElement


def per_word(bits: int) -> Fraction:
    return Fraction(32, bits)


def element_of(bits: int) -> WeightElement:
    return "int4" if bits <= 4 else "int8"


def recentre(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """Shifts values or zero points, in place, so that the middle of their range is that of the wider element."""
    return fields if bits in (4, 8) else fields.add_((8 if bits < 4 else 128) - 2 ** (bits - 1))


def unpack(words: torch.Tensor, count: int, bits: int, order: Sequence[int] | None = None) -> torch.Tensor:
    """The first `count` fields of words packed along their first dimension, as uint8.

    Fields follow each other from the lowest bit up, across words too. With `order`, field i of a word is at `order[i]`.
    """
    run = per_word(bits)  # as many fields as its numerator fill as many words as its denominator
    if short := -len(words) % run.denominator:
        words = functional.pad(words, (0, 0, 0, short))
    words = words.unflatten(0, (-1, run.denominator))
    fields = words.new_empty(len(words), run.numerator, words.shape[2], dtype=torch.uint8)
    for position, field in enumerate(order or range(run.numerator)):
        word, shift = divmod(field * bits, 32)
        fitting = min(bits, 32 - shift)
        value = (words[:, word] >> shift).bitwise_and_(2**fitting - 1)
        if fitting < bits:
            value |= (words[:, word + 1] & 2 ** (bits - fitting) - 1) << fitting
        fields[:, position] = value
    return fields.flatten(0, 1)[:count]


def pack_pairs(even: torch.Tensor, odd: torch.Tensor) -> torch.Tensor:
    return odd.bitwise_left_shift_(4).bitwise_or_(even)


def values_of(words: torch.Tensor, linear: Linear, bits: int) -> torch.Tensor:
    """The record's bytes, from words that are packed along the inputs."""
    inputs = len(linear.inputs)
    if bits in (4, 8):
        return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)[:, : inputs * bits // 8]
    fields = recentre(unpack(words.T, inputs, bits), bits).T
    return pack_pairs(fields[:, 0::2], fields[:, 1::2].clone()) if bits < 4 else fields
