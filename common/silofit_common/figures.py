"""Numbers as a table or a sentence shows them."""

import math


def number(value: float | None, digits: int = 5) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"


def p_value(value: float | None) -> str:
    return "" if value is None else "<0.001" if value < 0.001 else f"{value:.3f}"


def exp(value: float) -> float:
    return math.exp(value) if value < 700 else math.inf
