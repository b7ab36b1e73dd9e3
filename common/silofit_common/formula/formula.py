"""A formula's terms, expanded and ordered as R's `terms` does."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from pydantic import ValidationError

from silofit_common.formula.expressions import literal, tree_of, whole_number
from silofit_common.formula.syntax import Node, parse, quoted
from silofit_common.formula.tree import Expr, applied
from silofit_common.formula.variables import Variable, variable_named, variable_of
from silofit_common.limits import MAX_LABEL_CHARS, MAX_TERMS
from silofit_common.names import key

MAX_ORDER = 6
MOST_WORK = 200_000  # products tried in one formula
Crossing = frozenset[Variable]


@dataclass(frozen=True)
class Formula:
    response: Variable
    terms: tuple[tuple[Variable, ...], ...]
    intercept: bool
    offset: Expr | None
    has_dot: bool
    columns: tuple[str, ...]  # all that it names, even to remove them
    random: "Formula | None" = None  # the left side of (1 + x | site)
    group: str = ""  # and its right side
    text: str = ""
    trials: Expr | None = None  # of cbind(hits, misses), whose response is the share of hits
    times: tuple[Variable, ...] = ()  # of Surv(): the time, or the start and the stop. The response is its status
    strata: tuple[Variable, ...] = ()
    has_site_strata: bool = False  # it says strata(site)

    def with_dot(self, columns: Iterable[str]) -> "Formula":
        """Return the formula with its dot standing for these columns."""
        return parse_formula(self.text, tuple(columns)) if self.has_dot else self

    @cached_property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(each for term in self.terms for each in term))

    @property
    def outcome_variables(self) -> tuple[Variable, ...]:
        """A row needs a value in each, and none of them is ever filled in."""
        return self.response, *self.times, *self.strata

    def feature_of(self, variable: Variable) -> str:
        """Return the name of the column that a site works out for a variable.

        That of factor(ward) is just ward, unless the formula has ward in another form too.
        """
        if not variable.is_factor:
            return variable.feature
        rivals = (each for each in (self.response, *self.variables) if key(each.feature) == key(variable.feature))
        clash = any(each.tree != variable.tree or not each.is_factor for each in rivals)
        return f"factor({variable.feature})" if clash else variable.feature


@dataclass
class _Sum:
    terms: dict[Crossing, None] = field(default_factory=dict)
    intercept: bool | None = None


class _Expander:
    def __init__(self, dot: Sequence[str]) -> None:
        self.dot = dot
        self.has_dot = False
        self.work = 0
        self.seen: dict[Variable, Variable] = {}
        self.spellings: dict[str, str] = {}
        self.offsets: list[Expr] = []
        self.bars: list[Node] = []
        self.strata: list[Variable] = []
        self.crossed_strata: set[Crossing] = set()
        self.has_site_strata = False

    def respelled(self, tree: Expr) -> Expr:
        """Letter case does not tell columns apart, so the first spelling of each stands."""
        return tree.respelled(lambda name: self.spellings.setdefault(key(name), name))

    def variable(self, found: Variable) -> Variable:
        found = replace(found, tree=self.respelled(found.tree))
        return self.seen.setdefault(found, found)

    def expand(self, node: Node, on_top: bool = False) -> _Sum:
        """Offsets and random effects stand only `on_top`, where they are simply added."""
        if node.kind == "group":
            if node.args[0].kind != "chain" or node.args[0].value not in ("|", "||"):
                return self.expand(node.args[0], on_top)
            self.bars.append(node.args[0])
        elif node.calls("offset"):
            self.offsets.append(self.respelled(tree_of(node.arguments("x")["x"])))
            if self.offsets[-1].kind == "text":
                raise node.error("an offset is a number.")
        elif node.calls("strata"):
            strata = self._add_strata(node)
            if strata and not on_top:  # in an interaction, each stratum has a coefficient of its own
                self.crossed_strata.add(strata)
                return _Sum({strata: None})
        else:
            return self._terms(node, on_top)
        if not on_top:
            raise node.error("this can only be added to a formula, with +.")
        return _Sum()

    def _add_strata(self, node: Node) -> Crossing:
        own = []
        for found in map(variable_of, node.args):
            if found.shape or found.scale:
                raise node.error("strata() takes categories.")
            if found.is_column and key(found.feature) == "site":
                self.has_site_strata = True
            else:
                own.append(self.variable(replace(found, is_factor=True)))
        self.strata += own
        return frozenset(own)

    def _terms(self, node: Node, on_top: bool) -> _Sum:
        if (value := literal(node)) in (0, 1, -1):
            return _Sum(intercept=value == 1)
        if node.kind == "chain" and node.value in ("+", "-", "*", "/", ":", "%in%", "^"):
            total = self.expand(node.args[0], on_top and node.value in "+-")
            for mark, each in zip(node.marks[1:], node.args[1:], strict=True):
                total = self._combine(total, mark, each, on_top)
                if len(total.terms) > MAX_TERMS:
                    raise each.error(f"this expands to more than {MAX_TERMS:,} terms.")
            return total
        if node.kind == "prefix" and node.value != "!":
            return self._combine(_Sum(), node.value, node.args[0], on_top)
        if node.kind == "chain" and node.value in ("|", "||", "~"):
            raise node.args[1].error(f"'{node.value}' cannot stand before this. A random effect is written (1 | site).")
        if (node.kind, node.value) == ("name", "."):
            self.has_dot = True
            found = list(map(variable_named, self.dot))
        else:
            found = [variable_of(node)]
        return _Sum(dict.fromkeys(frozenset([self.variable(each)]) for each in found))

    def _combine(self, left: _Sum, mark: str, node: Node, on_top: bool) -> _Sum:
        if mark == "^":
            terms = left.terms
            for _ in range(whole_number(node, 1, MAX_ORDER) - 1):
                terms = self._cross(left.terms, terms, node)
            return _Sum(terms, left.intercept)
        if mark == "-" and node.calls("strata"):
            raise node.error("this can only be added to a formula, with +.")
        right = self.expand(node, on_top and mark == "+")
        intercept = left.intercept if right.intercept is None else right.intercept != (mark == "-")
        if mark == "-":
            return _Sum({term: None for term in left.terms if term not in right.terms}, intercept)
        if mark == "+":
            return _Sum(left.terms | right.terms, intercept)
        if mark == "%in%":
            return _Sum(self._cross(left.terms, [frozenset().union(*right.terms)], node), intercept)
        if mark == "/":
            return _Sum(left.terms | self._cross([frozenset().union(*left.terms)], right.terms, node), intercept)
        crossed = self._cross(left.terms, right.terms, node)
        return _Sum(left.terms | right.terms | crossed if mark == "*" else crossed, intercept)

    def _cross(self, left: Collection[Crossing], right: Collection[Crossing], node: Node) -> dict[Crossing, None]:
        self.work += len(left) * len(right)
        crossed = {} if self.work > MOST_WORK else dict.fromkeys(one | other for one in left for other in right)
        if self.work > MOST_WORK or len(crossed) > MAX_TERMS:
            raise node.error(f"this expands to more than {MAX_TERMS:,} terms.")
        if any(len(each) > MAX_ORDER for each in crossed):
            raise node.error(f"an interaction may have {MAX_ORDER} variables.")
        return crossed

    def ordered(self, total: _Sum) -> tuple[tuple[Variable, ...], ...]:
        place = {each: index for index, each in enumerate(self.seen)}
        terms = [term for term in total.terms if term not in self.crossed_strata]
        return tuple(tuple(sorted(term, key=place.__getitem__)) for term in sorted(terms, key=len))


def _counted_outcome(node: Node) -> tuple[Variable, Expr]:
    """Return the share of hits, and the trials that it is a share of."""
    given = node.arguments("hits", "misses", needed=2)
    hits, misses = tree_of(given["hits"]), tree_of(given["misses"])
    try:
        trials = applied("+", hits, misses)
        return Variable(node.typed, node.typed, applied("/", hits, trials)), trials
    except ValidationError:
        raise node.error("cbind() takes two counts.") from None


def _timed_outcome(node: Node) -> tuple[Variable, list[Variable]]:
    """Return the status, and the one or two times."""
    given = node.arguments("time", "time2", "event")
    *times, status = (given[name] for name in ("time", "time2", "event") if name in given)
    if not times:
        raise node.error("write Surv(time, status), or Surv(start, stop, status).")
    if len(node.typed) > MAX_LABEL_CHARS:
        raise node.error(f"the outcome may have {MAX_LABEL_CHARS} characters.")
    if not tree_of(status).columns:
        raise status.error("the status needs a column.")
    variables = []
    for each in times:
        tree = tree_of(each)
        if tree.kind in ("text", "truth"):
            raise each.error("a time is a number, or the difference of two dates.")
        variables.append(Variable(each.typed, tree.text if tree.op == "column" else each.typed, tree))
    return Variable(node.typed, node.typed, applied("place", tree_of(status))), variables


@lru_cache(maxsize=64)
def parse_formula(text: str, dot: tuple[str, ...] = ()) -> Formula:
    """Parse a formula. `dot` holds the columns that a dot stands for."""
    node = parse("--formula", text)
    expander = _Expander(dot)
    if node.kind != "chain" or node.marks != ("", "~"):
        raise node.error("a formula has an outcome, one ~ and terms, such as cost ~ age + sex.")
    left, right = node.args
    trials = None
    times: list[Variable] = []
    if left.calls("cbind"):
        outcome, trials = _counted_outcome(left)
    elif left.calls("Surv"):
        outcome, times = _timed_outcome(left)
    else:
        outcome = variable_of(left)
    response = expander.variable(outcome)
    times = list(map(expander.variable, times))
    if response.shape or left.bare.marks[1:2] == ("+",):
        raise left.error("the outcome is one column or expression. Write a sum as I(a + b).")
    fixed = expander.expand(right, on_top=True)
    if any(response in term for term in fixed.terms):
        raise right.error("the outcome cannot also be a term.")
    try:
        offset = applied("+", *expander.offsets) if len(expander.offsets) > 1 else next(iter(expander.offsets), None)
    except ValidationError:
        raise right.error("the offsets are too long.") from None
    random = None
    group = ""
    for bar in expander.bars:
        if random or bar.marks != ("", "|") or bar.args[1].kind not in ("name", "quoted"):
            raise bar.error("there may be one random part, such as (1 | site) or (1 + age | site).")
        own = expander.expand(bar.args[0])
        group = bar.args[1].value
        random = Formula(response, expander.ordered(own), own.intercept is not False, None, False, ())
    columns = tuple(expander.spellings.values())
    terms = expander.ordered(fixed)
    intercept = fixed.intercept is not False
    if (expander.strata or expander.has_site_strata) and not times:
        raise right.error("strata() is for a Surv() outcome. For an intercept for each site, give --site-effects.")
    formula = Formula(response, terms, intercept, offset, expander.has_dot, columns, random, group, text, trials)
    strata = tuple(dict.fromkeys(expander.strata))
    return replace(formula, times=tuple(times), strata=strata, has_site_strata=expander.has_site_strata)


def formula_text(target: str, features: Sequence[str] | None) -> str:
    """Return the formula that --target and --features stand for. With no features, it takes all other columns."""
    terms = "." if features is None else " + ".join(map(quoted, features))
    return f"{quoted(target)} ~ {terms or 1}"
