"""NumPy's arithmetic in SQL, with NULL for NaN.

PostgreSQL ends a query at log(0), at a division by 0, and at a result too large or too small for a double. NumPy goes
on with an infinity or 0, so that pmax(log(0), -5) is -5. Each operation here catches those cases first.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import erfcx

from silofit.predict.sql.steps import Steps
from silofit.predict.sql.syntax import case, double, joined, number
from silofit_common.maths.piecewise import Piecewise

_LARGEST = 1.797693134862e308
_LARGEST_LOG = 709.782712893  # exp() of more is infinite
_SMALLEST_LOG = -744.4  # and of less it is 0, or the one double next to 0
_SAFE = 1e300  # a result that lies between this and its inverse needs no guard
_LONGEST_INLINE = 120


@dataclass(frozen=True)
class Value:
    """A number in SQL. Unless it is 0 or NULL, its magnitude lies from `least` to `most`."""

    sql: str
    least: float = 0.0
    most: float = math.inf


def constant(value: float) -> Value:
    size = abs(value) if abs(value) > 0 else 1.0
    return Value(number(value), min(size, _SAFE), size)


def truth(condition: str) -> Value:
    """Return 1 or 0, and NULL where the condition is."""
    return Value(f"CAST({condition} AS INTEGER)", 1.0, 1.0)


def _is_named(value: Value) -> bool:
    return value.sql.isidentifier() and value.sql.startswith("value_")


def _polynomial_of_erfc() -> list[float]:
    """Return the P of `normal_cdf` in powers of 2t − 1, the highest first."""
    nodes = chebyshev.chebpts1(25)
    t = (nodes + 1) / 2
    series = chebyshev.chebfit(nodes, np.log(erfcx(2 / t - 2) / t), len(nodes) - 1)
    return [float(each) for each in chebyshev.cheb2poly(series)[::-1]]


class Arithmetic:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def named(self, value: Value) -> Value:
        """Return the value as a double with a name, which is cheap to repeat."""
        return value if _is_named(value) else replace(value, sql=self._steps.name("value", double(value.sql)))

    def _short(self, value: Value) -> str:
        return (self.named(value) if len(value.sql) > _LONGEST_INLINE else value).sql

    @property
    def _infinity(self) -> str:
        return self.named(constant(math.inf)).sql

    def _nan_as_null(self, sql: str) -> str:
        """SQLite has no NaN. PostgreSQL has one that equals itself."""
        return f"NULLIF({sql}, {self._infinity} - {self._infinity})"

    def negative(self, x: Value) -> Value:
        return replace(x, sql=f"(-1.0 * {self.named(x).sql})")

    def plus(self, *parts: Value) -> Value:
        most = sum(each.most for each in parts)
        if most < _SAFE:
            first, *others = (each.sql for each in parts)
            # Rounding leaves no sum between 0 and the last digit of its smallest part.
            least = min(each.least for each in parts) * 2.0**-53
            return self.named(Value(joined("+", [double(first), *others]), least, most))
        if len(parts) == 1:
            return parts[0]
        middle = len(parts) // 2 if len(parts) > 30 else -1  # a short sum keeps NumPy's order
        a = self.named(self.plus(*parts[:middle])).sql
        b = self.named(self.plus(*parts[middle:])).sql
        overflows = f"sign({a}) = sign({b}) AND abs({a}) > {_LARGEST} - abs({b})"
        return self.named(Value(case([(overflows, f"{a} * {self._infinity}")], self._nan_as_null(f"{a} + {b}"))))

    def times(self, x: Value, y: Value) -> Value:
        least, most = x.least * y.least, x.most * y.most
        if least > 1 / _SAFE and most < _SAFE:
            first = self._short(x) if _is_named(x) or _is_named(y) else double(self._short(x))
            return Value(f"({first} * {self._short(y)})", least, most)
        a, b = self.named(x).sql, self.named(y).sql
        product = self._nan_as_null(f"{a} * {b}")
        arms = [(f"{a} = 0 OR {b} = 0", product)]
        arms += self._out_of_range(f"ln(abs({a})) + ln(abs({b}))", f"sign({a}) * sign({b})")
        return self.named(Value(case(arms, product), 0.0, max(most, 1.0)))

    def over(self, x: Value, y: Value) -> Value:
        a, b = self.named(x).sql, self.named(y).sql
        sign_of_zero = f"CASE WHEN atan2({b}, -1) < 0 THEN -1 ELSE 1 END"
        arms = [
            (f"{b} = 0", f"NULLIF({a}, 0) * {self._infinity} * {sign_of_zero}"),
            (f"{a} = 0", f"{a} / {b}"),
            *self._out_of_range(self._nan_as_null(f"ln(abs({a})) - ln(abs({b}))"), f"sign({a}) * sign({b})"),
        ]
        return self.named(Value(case(arms, self._nan_as_null(f"{a} / {b}"))))

    def _out_of_range(self, log_of_size: str, sign: str) -> list[tuple[str, str]]:
        return [
            (f"{log_of_size} > {_LARGEST_LOG}", f"{sign} * {self._infinity}"),
            (f"{log_of_size} < {_SMALLEST_LOG}", f"{sign} * 0.0"),
        ]

    def power(self, x: Value, y: Value) -> Value:
        if y == constant(2.0):
            return self.times(x, x)
        x = self.named(x)
        a, b = x.sql, self.named(y).sql
        log_of_size = self.times(y, self.log(Value(f"abs({a})"))).sql
        sign = case([(f"{a} < 0 AND {b} = floor({b})", f"power(sign({a}), {b})")], "1")
        arms = [
            (f"{a} < 0 AND {a} > -{self._infinity} AND {b} <> floor({b})", "NULL"),
            *self._out_of_range(log_of_size, sign),
            (f"{a} IS NOT NULL AND {b} IS NOT NULL", f"power({a}, {b})"),
        ]
        return self.named(Value(case(arms)))

    def exp(self, x: Value) -> Value:
        a = self.named(x).sql
        return self.named(Value(case(self._out_of_range(a, "1"), f"exp({a})")))

    def log(self, x: Value) -> Value:
        a = self.named(x).sql
        return self.named(Value(case([(f"{a} > 0", f"ln({a})"), (f"{a} = 0", f"-{self._infinity}")]), 1e-17))

    def log_to(self, base: int, x: Value) -> Value:
        """It is exact at a power of the base, so that floor(log10(1000)) is 3."""
        x = self.named(x)
        near = self.named(Value(f"{self.log(x).sql} / {number(math.log(base))}")).sql
        whole = f"floor({near} + 0.5)"
        arms = [(f"abs({near}) > {int(math.log(_SAFE, base))}", near), (f"{x.sql} = power({base}, {whole})", whole)]
        return self.named(Value(case(arms, near), 1e-17))

    def log1p(self, x: Value) -> Value:
        """Kahan's form, which keeps the digits that 1 + x loses."""
        a = self.named(x).sql
        log = self.log(Value(f"1 + {a}")).sql
        arms = [(f"1 + {a} = 1", a), (f"abs({a}) < 1", f"{log} * ({a} / ((1 + {a}) - 1))")]
        return self.named(Value(case(arms, log)))

    def sqrt(self, x: Value) -> Value:
        a = self.named(x).sql
        return self.named(Value(case([(f"{a} >= 0", f"sqrt({a})")]), max(math.sqrt(x.least), 1e-162), x.most**0.5))

    def abs(self, x: Value) -> Value:
        return replace(x, sql=f"abs({self.named(x).sql})")

    def floor(self, x: Value) -> Value:
        return Value(f"floor({self.named(x).sql})", 1.0, x.most + 1)

    def smaller(self, x: Value, y: Value) -> Value:
        return self.either(self.compared("<", x, y), x, y)

    def larger(self, x: Value, y: Value) -> Value:
        return self.either(self.compared(">", x, y), x, y)

    def compared(self, operator: str, x: Value, y: Value) -> Value:
        return truth(f"{self.named(x).sql} {operator} {self._short(y)}")

    def either(self, test: Value, yes: Value, no: Value) -> Value:
        holds = self.named(test).sql
        sql = case([(f"{holds} <> 0", self.named(yes).sql), (f"{holds} = 0", self.named(no).sql)])
        return self.named(Value(sql, min(yes.least, no.least), max(yes.most, no.most)))

    def curve(self, shape: Piecewise, x: Value) -> Value:
        a = self.named(x).sql

        def of_the_piece(numbers: tuple[float, ...]) -> Value:
            if len(set(numbers)) == 1:
                return constant(numbers[0])
            sizes = [abs(each) for each in numbers if each]
            arms = [(f"{a} < {number(end)}", number(each)) for end, each in zip(shape.breaks, numbers, strict=False)]
            return Value(case(arms, number(numbers[-1])), min(sizes), max(sizes))

        origins, total, *lower = map(of_the_piece, zip(*shape.pieces, strict=True))
        shifted = self.plus(x, replace(origins, sql=f"(-{origins.sql})"))
        scaled = self.named(self.times(shifted, constant(1 / shape.unit)))
        for coefficient in lower:  # Horner's rule
            total = self.plus(self.times(total, scaled), coefficient)
        return total

    def logistic(self, x: Value) -> Value:
        a = self.named(x).sql
        arms = [(f"{a} > 700", "1"), (f"{a} < -700", number(math.exp(-700)))]
        return self.named(Value(case(arms, f"1 / (1 + exp(-{a}))"), 1e-305, 1.0))

    def normal_cdf(self, x: Value) -> Value:
        """SQLite has no erf. But with t = 2/(2 + z), erfc(z) is t·exp(P(t) − z²) to 14 digits, for a polynomial P."""
        a = self.named(x).sql
        size = case([(f"abs({a}) > 38", "38"), (f"abs({a}) < 1e-20", "0")], f"abs({a})")
        z = self.named(Value(f"{size} * {number(math.sqrt(0.5))}")).sql
        t = self.named(Value(f"2 / (2 + {z})")).sql
        total = "0"
        for place, coefficient in enumerate(_polynomial_of_erfc(), 1):
            total = f"({total} * (2 * {t} - 1) + {number(coefficient)})"
            total = total if place % 9 else self.named(Value(total)).sql
        tail = self.named(Value(f"0.5 * {t} * exp({total} - {z} * {z})")).sql
        return Value(case([(f"{a} < -38", "0"), (f"{a} < 0", tail)], f"1 - {tail}"), 0.0, 1.0)
