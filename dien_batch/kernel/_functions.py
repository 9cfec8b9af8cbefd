"""Activations from sums and products, since the C library would take one lane at a time.

They are to the base 2, which is quicker. The factor `LOG2_E` goes into the weights before them.
"""

import math

from dien_batch.kernel._values import Lanes

LOG2_E = math.log2(math.e)
# 2^f = (f^2 + B f + A) / (f^2 - B f + A) within 5e-7 for |f| up to 1/2, by a minimax fit.
_A, _B = 25.0391068, 8.67783884
_EDGE = 40.0  # a product of a few smaller powers would be subnormal, which is slow
_LARGEST_EXPONENT = 120.0  # that a float has room for, beside the factor `above`
# A sum with it is rounded to a whole number n, and has the exponent of 2^n in its lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


def decay2(x: Lanes) -> Lanes:
    """2^-x."""
    power, above, below = _decay2_parts(x, math.inf)
    return power * above / below


def sigmoid2(x: Lanes, bound: float = math.inf) -> Lanes:
    """sigmoid(y) for x = y * LOG2_E. It is quicker if |x| is known to have a small `bound`."""
    power, above, below = _decay2_parts(x, bound)
    return below / (power * above + below)


def tanh2(x: Lanes, bound: float = math.inf) -> Lanes:
    """tanh(y) for x = 2 y * LOG2_E."""
    return 2 * sigmoid2(x, bound) - 1


def prelu(x: Lanes, slope: Lanes) -> Lanes:
    return x.at_least(0) + slope * x.at_most(0)


def _decay2_parts(x: Lanes, bound: float) -> tuple[Lanes, Lanes, Lanes]:
    """2^-x = 2^n * 2^f, as power * above / below."""
    if bound > _LARGEST_EXPONENT:
        x = x.at_least(-_EDGE).at_most(_EDGE)
    rounded = _ROUNDER - x
    f = (_ROUNDER - rounded) - x
    above = (f + _B) * f + _A
    return rounded.as_exponent(), above, above - f * (2 * _B)
