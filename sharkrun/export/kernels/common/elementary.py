"""The functions that a per-token program calls, on f32 scalars or vectors.

Those that a device may lack are built from `Workgroup.exp` and short series. Each is within a few
units in the last place, except `erf`, whose absolute error is below 4e-7.
"""

import math
import operator
from collections.abc import Callable, Sequence

from sharkrun.export.kernels.dsl.values import F32, I32, Value
from sharkrun.export.kernels.dsl.workgroup import ROUNDER, ROUNDER_BITS, Workgroup

# Abramowitz and Stegun, formula 7.1.26.
_ERF_SCALE = 0.3275911
_ERF_COEFFICIENTS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# Minimax fits: of log2 P(Z > x) for a standard normal Z on [0, 6], and of 2**x on [-0.5, 0.5].
_NORMAL_TAIL_END = 6.0
_LOG2_NORMAL_TAIL = (
    *(-1.0, -1.15113378, -0.458971024, -0.0531561449),
    *(7.92236533e-3, -7.2288909e-4, 2.79814085e-5),
)
_EXP2 = (1.0, 0.693147004, 0.240222424, 0.0555073395, 9.6715223e-3, 1.32647424e-3)


def _polynomial(workgroup: Workgroup, x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start with that of x**0."""
    total = workgroup.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = workgroup.fma(total, x, coefficient)
    return total


def expm1(workgroup: Workgroup, x: Value) -> Value:
    series = x * _polynomial(workgroup, x, [1 / math.factorial(n) for n in range(1, 9)])
    return (x.math("absf") < 0.5).where(series, workgroup.exp(x) - 1.0)


def log1p(workgroup: Workgroup, x: Value) -> Value:
    """Near 0 it is 2 atanh(x / (2 + x))."""
    s = x / (x + 2.0)
    series = s * _polynomial(workgroup, s * s, [2 / n for n in range(1, 16, 2)])
    return (x.math("absf") < 0.5).where(series, (x + 1.0).math("log"))


def tanh(workgroup: Workgroup, x: Value) -> Value:
    grown = expm1(workgroup, x.clamp(-10.0, 10.0) * 2.0)
    return grown / (grown + 2.0)


def erf(workgroup: Workgroup, x: Value) -> Value:
    t = 1.0 / workgroup.fma(x.math("absf"), _ERF_SCALE, 1.0)
    tail = t * _polynomial(workgroup, t, _ERF_COEFFICIENTS) * workgroup.exp(x * x * -1.0)
    return (x < 0.0).where(tail - 1.0, 1.0 - tail)


def exp2(workgroup: Workgroup, x: Value) -> Value:
    """Computes 2**x for x from -125 to 127, in half the instructions of `Workgroup.exp`."""
    rounded = x + ROUNDER  # Its low bits are the nearest integer.
    power = _polynomial(workgroup, x - (rounded.view(I32) - ROUNDER_BITS).to(F32), _EXP2)
    return (power.view(I32) + (rounded.view(I32) << 23)).view(F32)


def gelu(workgroup: Workgroup, x: Value) -> Value:
    """Computes max(x, 0) - |x| * tail(|x|), with no division. Its absolute error is below 5e-7."""
    size = x.math("absf").min(_NORMAL_TAIL_END)
    tail = exp2(workgroup, _polynomial(workgroup, size, _LOG2_NORMAL_TAIL))
    return workgroup.fma(size * -1.0, tail, (x < 0.0).where(0.0, x))


def gelu_tanh(workgroup: Workgroup, x: Value) -> Value:
    z = x * (workgroup.fma(x * x, 0.044715, 1.0) * -math.sqrt(8 / math.pi))
    return x / (1.0 + workgroup.exp(z))


def functions(workgroup: Workgroup) -> dict[str, Callable[..., Value]]:
    """Returns an emitter for each of the op's `FUNCTIONS`."""
    one = workgroup.kernel.constant(1.0, F32)
    return {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "div": operator.truediv,
        "maximum": Value.max,
        "minimum": Value.min,
        "lt": lambda a, b: (a < b).where(one, 0.0),
        "le": lambda a, b: (a <= b).where(one, 0.0),
        "eq": lambda a, b: (a == b).where(one, 0.0),
        "where": lambda condition, yes, no: (condition == 0.0).where(no, yes),
        "abs": lambda x: x.math("absf"),
        "floor": lambda x: x.math("floor"),
        "sqrt": lambda x: x.math("sqrt"),
        "exp": workgroup.exp,
        "expm1": lambda x: expm1(workgroup, x),
        "log": lambda x: x.math("log"),
        "log1p": lambda x: log1p(workgroup, x),
        "tanh": lambda x: tanh(workgroup, x),
        "erf": lambda x: erf(workgroup, x),
        "silu": lambda x: x / (1.0 + workgroup.exp(x * -1.0)),
        "gelu_tanh": lambda x: gelu_tanh(workgroup, x),
    }
