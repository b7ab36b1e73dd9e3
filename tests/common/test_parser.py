"""The parser refuses what is outside the grammar, at once and with the place."""

import contextlib
import re

import numpy as np
import pytest

import silofit
from silofit_client.rows.derived import TableInputs
from silofit_client.tables.reading import Source
from silofit_common.formula.expressions import parse_condition
from silofit_common.formula.values import numbers_of
from silofit_common.spec.job import make_job
from silofit_server.report.figures import figures_of
from support.clinic import pooled_clinics


@pytest.mark.parametrize(
    ("formula", "words", "place"),
    [
        ("y ~ age +", "expected a column", 9),
        ("y ~ lgo(age)", "Did you mean 'log'", 4),
        ("y ~ __import__('os').system('id')", "expected an operator", 20),
        ("y ~ a + eval('1')", "no function 'eval'", 8),
        ("y ~ body mass", "backticks", 9),
        ("y ~ d$age", "not allowed", 5),
        ("y ~ (a + b", "closing bracket", 10),
        ("y ~ log(scale(a))", "whole term", 8),
        ("y ~ cut(a, 3)", "extremes", 11),
        ("y ~ ns(a, df=500)", "1 to 30", 13),
        ("y ~ I(a > 'x')", "text can only be compared", 6),
        ("y ~ a:offset(b)", "only be added", 6),
        ("y + z ~ a", "one column", 0),
        ("age + sex", "one ~", 0),
    ],
)
def test_a_mistake_is_pointed_at(formula, words, place):
    with pytest.raises(silofit.InputError, match=re.escape(words)) as refused:
        make_job(formula=formula)
    assert str(refused.value).endswith(f"\n  {formula}\n  {' ' * place}^")


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ " + "(" * 5000 + "a" + ")" * 5000,
        "y ~ I(" + "-" * 5000 + "a)",
        "y ~ I(" + "a - " * 4000 + "a)",
        "y ~ " + "*".join(f"x{n}" for n in range(40)),
        "y ~ (" + "+".join(f"x{n}" for n in range(900)) + ")^6",
        "y ~ " + "a + " * 10**6,
    ],
    ids=len,
)
def test_what_is_nested_or_expands_past_a_limit_is_refused(formula):
    with pytest.raises(silofit.InputError, match=r"limit|more than|may have"):
        make_job(formula=formula)


def test_a_long_plain_formula_is_within_the_limits():
    assert len(make_job(formula="y ~ " + " + ".join(f"x{n}" for n in range(1000))).analysis.model.formula.terms) == 1000


def test_conditions_follow_rs_rules_for_missing_values():
    inputs = TableInputs(Source({"a": [1, None, None, 0], "b": [True, False, True, None]}).read())
    for text, wanted in {
        "a > 0 & b": [1, 0, np.nan, 0], "a == 1 | b == TRUE": [1, np.nan, 1, np.nan], "!a %in% 1:3": [0, 1, 1, 1],
        "is.na(a) || a != 0": [1, 1, 1, 0], "-2^2 == -4 * 2^-1 * 2": [1, 1, 1, 1],
    }.items():  # fmt: skip
        np.testing.assert_array_equal(numbers_of(parse_condition(text), inputs), wanted, err_msg=text)


PIECES = re.split(
    " ",
    "age age age sex ward cost . 0 1 2 3 1e999 -1 'f' '' `age` NA TRUE Inf + + - * : / ^ ~ | & ! > == %in% ( ) ) ) , , "
    "= log( I( ns( bs( poly( cut( c( factor( relevel( ifelse( scale( offset( is.na( df= knots= \\ $ ; \x00 é ` ' exec(",
)
WHOLE = [
    "ns(age, 2)",
    "bs(bmi, knots=c(25))",
    "poly(age, 2)",
    "cut(age, c(0, 50, 99))",
    "relevel(ward, 'west')",
    "ifelse(age > 50, 'a', sex)",
    "scale(bmi)",
    "I(age / educ)",
    "factor(educ)",
    "ward",
]


@pytest.mark.thorough
def test_random_text_gives_a_model_or_an_input_error():
    random, fitted = np.random.default_rng(0), 0
    sites = {"a": Source(pooled_clinics()[:120]).read()}
    for _ in range(6000):
        tokens = re.findall(
            r"[\w.']+\(?|\S", f"cost ~ {random.choice(WHOLE)} {random.choice(list('+*:'))} {random.choice(WHOLE)}"
        )
        for _ in range(random.integers(1, 4)):
            place = random.integers(len(tokens))
            tokens[place : place + random.integers(2)] = [PIECES[random.integers(len(PIECES))]]
        with contextlib.suppress(silofit.InputError):
            make_job(target="cost", where=" ".join(tokens[2:]))
        with contextlib.suppress(silofit.InputError):
            make_job(formula=(text := " ".join(tokens)))
            if fitted < 150:
                fitted += 1
                figures_of(silofit.fit(sites, formula=text, strategy="exact"))
    assert fitted == 150
