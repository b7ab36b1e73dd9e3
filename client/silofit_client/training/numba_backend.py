"""The compiled backend. It compiles the very loss and penalty functions that NumPy runs."""

import hashlib
import marshal
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

from silofit_client.training.descent import Descent, Stepper
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.normal import normal_cdf
from silofit_common.maths.penalty import proximal_terms, shrink

ROWS_AHEAD = 12
FLOATS_PER_CACHE_LINE = 8


def _prefetch(typing_context: Any, address: Any) -> Any:
    """Ask the processor for the memory at an address. A shuffled epoch otherwise waits for every row."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, int32(0), int32(3), int32(1)])

    return numba.void(address), generate


prefetch = intrinsic(_prefetch)
overload(normal_cdf)(lambda x: lambda x: 0.5 * math.erfc(-x * math.sqrt(0.5)))
register_jitable(shrink)
register_jitable(proximal_terms)


@cache
def _kernel(kind: type[Loss]) -> Callable[..., None]:
    """Compile the steps. For a loss of the residual, the dot product starts from −y, and the target is 0."""
    gradient_of = register_jitable(kind.gradient)
    shift = kind.of_residual

    def steps(
        z: Floats, y: Floats, order: Ints, coefficients: Floats, anchor: Floats, baseline: Floats, drift: Floats,
        l1: Floats, l2: Floats, size: int, step: float, mu: float, losses: Any, w: Floats, offset: Floats,
    ) -> None:  # fmt: skip
        rows = len(order)
        width = len(coefficients)
        gradient = np.zeros(width)
        loss = losses[0]
        threshold, factor = proximal_terms(l1, l2, step)
        for start in range(0, rows, size):
            count = min(size, rows - start)
            if count < size:
                step *= count / size
                threshold, factor = proximal_terms(l1, l2, step)
            for place in range(start, start + count):
                coming = order[min(place + ROWS_AHEAD, rows - 1)]
                prefetch(np.intp(y.ctypes.data) + 8 * coming)
                for column in range(0, width + FLOATS_PER_CACHE_LINE - 1, FLOATS_PER_CACHE_LINE):
                    prefetch(np.intp(z.ctypes.data) + 8 * (coming * width + column))
                row = np.uintp(order[place])
                eta = -y[row] if shift else 0.0
                for column in range(width):
                    eta += z[row, column] * coefficients[column]
                if len(offset):
                    eta += offset[row]
                slope = gradient_of(loss, 0.0 if shift else y[row], eta)
                if len(baseline):
                    slope -= baseline[row]
                if len(w):
                    slope *= w[row]
                for column in range(width):
                    gradient[column] += slope * z[row, column]
            for column in range(width):
                slope = gradient[column] / count + drift[column] + mu * (coefficients[column] - anchor[column])
                coefficients[column] = shrink(coefficients[column] - step * slope, threshold[column], factor[column])
                gradient[column] = 0.0

    # numba names its cache files after the function, and notices a change to this file only.
    codes = (marshal.dumps(each.__code__, 2) for each in (kind.gradient, shrink, proximal_terms))
    steps.__qualname__ = f"steps_{hashlib.sha256(kind.kind.encode() + b''.join(codes)).hexdigest()[:16]}"
    compile_steps = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy", nogil=True)
    vector = np.zeros(1)
    nothing = np.zeros(0, np.int64)
    try:
        kernel: Any = compile_steps(steps)
        kernel.enable_caching()
        kernel(
            np.zeros((1, 1)),
            vector,
            nothing,
            *[vector] * 6,
            1,
            0.0,
            0.0,
            np.zeros(1, _record_type(kind)),
            vector,
            vector,
        )
    except Exception:  # a cache that is read-only or damaged fails in many ways, and the kernel needs none
        kernel = compile_steps(steps)
    return kernel  # type: ignore[no-any-return]


def _record_type(kind: type[Loss]) -> np.dtype[Any]:
    return np.dtype([(name, np.float64) for name in kind.model_fields or ["unused"]])


def make_stepper(design: Block, descent: Descent) -> Stepper:
    kernel = _kernel(type(descent.loss))
    anchor = descent.anchor.copy()
    baseline, w, offset = (
        np.zeros(0) if v is None else v for v in (descent.baseline, design.row_weights, design.offset)
    )
    drift = np.zeros_like(anchor) if descent.drift is None else descent.drift.copy()
    l1 = descent.penalty.l1.copy()
    l2 = descent.penalty.l2.copy()
    losses = np.array([tuple(dict(descent.loss).values()) or (0.0,)], _record_type(type(descent.loss)))
    numbers = descent.batch_size, float(descent.step), float(descent.mu), losses

    def take_steps(coefficients: Floats, order: Ints) -> Floats:
        coefficients = coefficients.copy()
        kernel(design.z, design.y, order, coefficients, anchor, baseline, drift, l1, l2, *numbers, w, offset)
        return coefficients

    return take_steps
