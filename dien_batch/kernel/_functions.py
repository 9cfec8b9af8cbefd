"""Activations made of vector arithmetic, since the C library's work on one float at a time.

They use 2^x, which is quicker than e^x, so callers multiply their weights by `LOG2_E` beforehand.
"""

import math

from dien_batch.kernel._values import Lanes

LOG2_E = math.log2(math.e)
# 2^f = (f^2 + B f + A) / (f^2 - B f + A) within 5e-7 for |f| up to 1/2, by a minimax fit.
_A, _B = 25.0391068, 8.67783884
_CLAMP = 40.0  # on |x|: products of powers below 2^-40 could be subnormal, which is slow
_LARGEST_EXPONENT = 120.0  # up to here, power * numerator cannot overflow a float32
# Adding this to a float32 rounds it to an integer n, and leaves n + 127 in the sum's lowest bits.
# Those bits are the exponent field of the float 2^n.
_ROUNDER = 1.5 * 2**23 + 127


def decay2(x: Lanes) -> Lanes:
    """2^-x."""
    power, numerator, denominator = _decay2_parts(x, math.inf)
    return power * numerator / denominator


def sigmoid2(x: Lanes, bound: float = math.inf) -> Lanes:
    """sigmoid(y) for x = y * LOG2_E. A small known `bound` on |x| saves clamping it."""
    power, numerator, denominator = _decay2_parts(x, bound)
    return denominator / (power * numerator + denominator)


def tanh2(x: Lanes, bound: float = math.inf) -> Lanes:
    """tanh(y) for x = 2 y * LOG2_E."""
    return 2 * sigmoid2(x, bound) - 1


def prelu(x: Lanes, slope: Lanes) -> Lanes:
    return x.at_least(0) + slope * x.at_most(0)


def _decay2_parts(x: Lanes, bound: float) -> tuple[Lanes, Lanes, Lanes]:
    """2^-x = 2^n * 2^f = power * numerator / denominator, where n is -x rounded to an integer."""
    if bound > _LARGEST_EXPONENT:
        x = x.at_least(-_CLAMP).at_most(_CLAMP)
    rounded = _ROUNDER - x
    f = (_ROUNDER - rounded) - x
    numerator = (f + _B) * f + _A
    return rounded.as_exponent(), numerator, numerator - f * (2 * _B)
