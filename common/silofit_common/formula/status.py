"""What the levels of a status or of a yes/no outcome state by themselves, and the trees for what a study states."""

from collections.abc import Sequence

from silofit_common.formula.tree import OF_LEVELS, Expr, applied
from silofit_common.names import tidy

CENSORED = "(censored)"  # the level that stands for all those that a study names as censored
UNSEEN = "(unseen)"  # in a stored order, it stands for a first level that the site does not name
# Each pair means no and yes.
NO_AND_YES = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"))
CENSORING_WORDS = ("censored", "censor")
# These can only mean that there was no event. A word that may mean one in some study, such as "active", is not here.
NO_EVENT_WORDS = (
    *CENSORING_WORDS, "no", "false", "none", "no event", "event-free", "event free", "alive", "living", "survived",
    "survivor", "lost to follow-up",
)  # fmt: skip
# None of these can be somebody's name, so a site may name it however few people have it.
PLAIN_LEVELS = (*"0123456789", *(level for pair in NO_AND_YES for level in pair), *NO_EVENT_WORDS)


def is_level(tree: Expr, level: str) -> Expr:
    """Return the condition that the tree has this level."""
    return is_among(tree, [level])


def is_among(tree: Expr, levels: Sequence[str]) -> Expr:
    """Return the condition that the tree has one of these levels. It has no value where the tree has none."""
    return Expr(op="is", args=(tree,), labels=_spellings(levels))


def event_of(outcome: Expr, level: str | None = None) -> Expr:
    """Return the condition that an outcome's events meet. `level` picks one of several causes."""
    if outcome.op in OF_LEVELS:
        level = level or outcome.labels[:2][-1]  # of several causes, the event is the first
        outcome = outcome.args[0]
        if outcome.op == "ifelse" and outcome.args[1].text == CENSORED:
            outcome = outcome.args[2]
    if outcome.kind == "truth" and level != "FALSE":
        return outcome
    return is_level(outcome, level or "1")


def with_censoring(status: Expr, censored: Sequence[str]) -> Expr:
    """Return the status with these levels merged into CENSORED."""
    is_censored = Expr(op="%in%", args=(status,), labels=_spellings(censored))
    return applied("ifelse", is_censored, Expr(op="text", text=CENSORED), status)


def _spellings(levels: Sequence[str]) -> tuple[str, ...]:
    """Return the spellings of a level. A file may spell TRUE as a word or as 1."""
    numbers = {"TRUE": "1", "FALSE": "0"}
    return (*map(tidy, levels), *(numbers[each.upper()] for each in levels if each.upper() in numbers))
