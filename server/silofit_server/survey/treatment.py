"""Which level is the treated one, under propensity weights."""

from silofit_common.errors import InputError
from silofit_common.names import find_level
from silofit_common.spec.analyses import Propensity


def is_reversed(propensity: Propensity, levels: list[str], is_stated: bool) -> bool:
    """Whether the treated are those without the propensity model's event.

    `levels` are that model's other level and its event, if its outcome is in words. `is_stated` is whether the data or
    the study say which is which. Only the ATT depends on that. The other weights are the same either way.
    """
    model = propensity.source.model
    treatment = model.formula.response.name
    if propensity.treated is None:
        if propensity.estimand == "att" and not is_stated:
            choices = " or ".join(f'treated = "{level}"' for level in levels)
            raise InputError(
                f"The ATT is the effect in the treated, and the levels of '{treatment}' do not say who those are. "
                f"Add the line {choices}.",
                for_sites=f"The levels of '{treatment}' do not say who the treated are.",
            )
        return False
    if model.event is not None:
        if not find_level(propensity.treated, [model.event]):
            raise InputError(f'The propensity model has event = "{model.event}". Give it the treated level there.')
        return False
    known = levels or ["0", "1"]
    spelled = {"FALSE": "0", "TRUE": "1"}.get(propensity.treated.upper(), "")
    if (treated := find_level(propensity.treated, known) or find_level(spelled, known)) is None:
        raise InputError(
            f"--treated names '{propensity.treated}', and '{treatment}' has the levels {known[0]} and {known[1]}.",
            for_sites="--treated names a level that no row has.",
        )
    return treated == known[0]
