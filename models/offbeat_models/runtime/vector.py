"""Float32 arithmetic for compiled loops that keeps the CPU's vector units busy.

The C library's functions take one number at a time, so these polynomials stand in for them, to about 2e-7.
"""

import math

import numpy as np
from numpy.typing import NDArray

from offbeat_models.runtime.compiled import fused

Floats = NDArray[np.float32]
F = np.float32

_EXP = tuple(F(1 / math.factorial(power)) for power in range(7, -1, -1))
_SINE = tuple(F((-1) ** (power // 2) / math.factorial(power)) for power in range(11, 0, -2))
_ATANH = tuple(F(2 / power) for power in range(9, 0, -2))
# Each constant in two parts, the first with few bits, so that its multiples are exact.
_LN2, _LN2_REST = F(0.693359375), F(math.log(2) - 0.693359375)
_PI, _PI_REST = F(3.140625), F(math.pi - 3.140625)
_ROOT_HALF_BITS = int(F(0.5**0.5).view(np.int32))


@fused
def _polynomial(x: F, coefficients: tuple[F, ...]) -> F:
    total = coefficients[0]
    for place in range(1, len(coefficients)):
        total = total * x + coefficients[place]
    return total


@fused
def exp(x: F) -> F:
    """Of `x` held within ±80, which keeps subnormal numbers, and infinity, out of what follows."""
    x = min(max(x, F(-80)), F(80))
    twos = np.rint(x * F(math.log2(math.e)))
    power: F = np.int32((twos + F(127)) * F(2**23)).view(np.float32)
    return power * _polynomial(x - twos * _LN2 - twos * _LN2_REST, _EXP)


@fused
def log(x: F) -> F:
    """Of a finite `x` above zero."""
    bits = F(x).view(np.int32)
    twos = np.int32(bits - _ROOT_HALF_BITS) >> 23
    near_one = np.int32(bits - (twos << 23)).view(np.float32)
    ratio = (near_one - F(1)) / (near_one + F(1))
    result: F = ratio * _polynomial(ratio * ratio, _ATANH) + F(np.int32(twos)) * F(math.log(2))
    return result


@fused
def sine(x: F) -> F:
    half_turns = np.rint(x * F(1 / math.pi))
    rest = x - half_turns * _PI - half_turns * _PI_REST
    odd = half_turns - F(2) * np.floor(half_turns * F(0.5))
    result: F = (F(1) - F(2) * odd) * rest * _polynomial(rest * rest, _SINE)
    return result
