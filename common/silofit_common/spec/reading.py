"""Reading flat options into a typed analysis. An option that the analysis does not take is refused, or gets a note."""

from collections.abc import Iterable
from typing import Any

from silofit_common.errors import InputError
from silofit_common.names import joined_by_and
from silofit_common.spec.options import Options, flag

_WITH_NOISE = "--bounds and --levels are for --epsilon, and without it no noise is added. Give --epsilon."
# What to say of an option that was not taken, if the analysis gave no reason of its own.
_NEEDS = {
    "by": "--by groups a description. For each site's own fit, give --by-site.",
    "at": "--at is for a time to event, with --exposure, --validate or --leave-site-out.",
    "bands": "--bands is for --rates, or for a Cox model with an --exposure.",
    "per": "--per is for --rates.",
    "standard": "--standard is for --rates.",
    "power": "--power is for --family tweedie.",
    "competing": (
        "--competing is for --family flexible. In curves and under --family fine-gray, every level competes that is "
        "not censored."
    ),
    "correlation": "--correlation needs an exact fit with --cluster COLUMN, the column that tells whose each row is.",
    "subgroups": "--subgroups needs --exposure, the term whose effect they are about.",
    "estimand": "--estimand is for --propensity.",
    "treated": "--treated is for --propensity.",
    "event": "--event is for a Surv() outcome, or for --family binomial.",
    "censored": "--censored is for a Surv() outcome.",
    "times": "--times is for --curves.",
    "source": "--source needs --mode transfer.",
    "party_id": "--party-id is for parties that are joined by id, with --mode vertical or transfer.",
    "bounds": _WITH_NOISE,
    "levels": _WITH_NOISE,
}

_USUAL = {"errors": "classical"}


class OptionReader:
    """Hands out a job's options, and remembers which were taken.

    So a new option is refused by every kind of analysis until one takes it.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self._taken: set[str] = set()
        self._without_effect: dict[str, str] = {}

    def take(self, name: str) -> Any:
        """Return the option's value, or its default if it has been found to have no effect."""
        if name in self._without_effect:
            return Options.model_fields[name].default
        self._taken.add(name)
        return getattr(self.options, name)

    def take_all(self, *names: str) -> dict[str, Any]:
        return {name: self.take(name) for name in names}

    def is_given(self, name: str) -> bool:
        """Return whether it is not at its default, nor at what an automatic default usually comes to."""
        default = Options.model_fields[name].default
        return getattr(self.options, name) not in (default, _USUAL.get(name, default))

    def pass_over(self, names: Iterable[str], reason: str) -> None:
        """Mark these options as harmless here, but without effect. An option's first reason counts."""
        for name in names:
            if name not in self._taken:
                self._without_effect.setdefault(name, reason)

    def refuse(self, names: Iterable[str], message: str) -> None:
        """Stop if any of these is given. In the message, {flags} stands for those that are."""
        if given := [flag(name) for name in names if self.is_given(name)]:
            raise InputError(message.replace("{flags}", joined_by_and(given)))

    @property
    def unused(self) -> list[str]:
        return [name for name in Options.model_fields if name not in self._taken]

    def refuse_the_rest(self, title: str) -> None:
        given = [name for name in self.unused if name not in self._without_effect and self.is_given(name)]
        messages = (_NEEDS.get(name, f"{title} takes no {flag(name)}.") for name in given)
        if given:
            raise InputError(" ".join(dict.fromkeys(messages)))

    def notes(self) -> list[str]:
        """Return a sentence for each reason why options that the user wrote have no effect."""
        flags: dict[str, list[str]] = {}
        for name, reason in self._without_effect.items():
            value = getattr(self.options, name)
            if name in self.options.model_fields_set and value is not None and value is not False:
                flags.setdefault(reason, []).append(flag(name))
        return [
            f"{joined_by_and(names)} {'has' if len(names) == 1 else 'have'} no effect {reason}."
            for reason, names in flags.items()
        ]
