"""Float32 arithmetic for compiled loops that keeps the CPU's vector units busy.

The C library's functions take one number at a time, so these polynomials stand in for them, to about 2e-7. A BLAS
would start threads of its own and round a row differently in each batch; `multiply` does neither.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from offbeat_models.runtime.compiled import compiled, fused

Floats = NDArray[np.float32]
F = np.float32
# A tile of results stays in registers: eight of AVX2's sixteen.
TILE_ROWS, TILE_COLUMNS = 4, 16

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


def padded(size: int, to: int = TILE_COLUMNS) -> int:
    return -(-size // to) * to


@intrinsic
def _tile(typing: Any, *inputs: Any) -> Any:
    """(left, right, start, out, left's first row, out's first row, column, depth, whether start is one row, floor)"""

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> None:
        kinds, values = signature.args[0], cgutils.unpack_tuple(builder, packed[0])
        first, to, column, depth, shared, floor = values[4:]
        lanes, index = ir.VectorType(ir.FloatType(), TILE_COLUMNS), ir.IntType(64)
        arrays = [context.make_array(kinds[n])(context, builder, values[n]) for n in range(4)]
        fma = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(lanes, [lanes] * 3), f"llvm.fmuladd.v{TILE_COLUMNS}f32"
        )

        def at(array: int, row: Any, place: Any, kind: Any = lanes) -> Any:
            pointer = cgutils.get_item_pointer(context, builder, kinds[array], arrays[array], [row, place])
            return builder.bitcast(pointer, kind.as_pointer())

        def spread(number: Any) -> Any:
            one = builder.insert_element(lanes(None), number, index(0))
            return builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), TILE_COLUMNS)(None))

        rows = [builder.add(to, index(n)) for n in range(TILE_ROWS)]
        starts = [builder.load(at(2, builder.select(shared, index(0), row), column), align=4) for row in rows]
        sums = [cgutils.alloca_once_value(builder, start) for start in starts]
        with cgutils.for_range(builder, depth) as loop:
            weights = builder.load(at(1, loop.index, column), align=4)
            for n, total in enumerate(sums):
                factor = spread(builder.load(at(0, builder.add(first, index(n)), loop.index, ir.FloatType())))
                builder.store(builder.call(fma, [factor, weights, builder.load(total)]), total)
        for row, total in zip(rows, sums, strict=True):
            value, least = builder.load(total), spread(floor)
            builder.store(builder.select(builder.fcmp_ordered("<", value, least), least, value), at(3, row, column), 4)

    return types.void(types.StarArgTuple.from_types(inputs)), generate


@compiled
def multiply(
    left: Floats, first: int, rows: int, depth: int, right: Floats, start: Floats, out: Floats, floor: F
) -> None:
    """out[:rows] = max(start + left[first : first + rows, :depth] @ right[:depth], floor), in whole tiles.

    So `left` and `out` need spare rows up to a multiple of TILE_ROWS, and `right` has a multiple of TILE_COLUMNS
    columns. `start` is one row, or as many as `out`, which it may be. All are contiguous.
    """
    reach = (rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
    narrow = min(start.shape[1], out.shape[1]) < right.shape[1] or right.shape[1] % TILE_COLUMNS
    if narrow or first + reach > len(left) or reach > len(out) or depth > min(left.shape[1], len(right)):
        raise ValueError("these shapes do not fit whole tiles")
    for row in range(0, rows, TILE_ROWS):
        for column in range(0, right.shape[1], TILE_COLUMNS):
            _tile(left, right, start, out, first + row, row, column, depth, len(start) == 1, floor)
