"""The models that are drawn. They come from the product's registries, so a new one is drawn once it is registered."""

from silofit_common.likelihoods import LIKELIHOODS, LOSSES

CURVES, RATES = "curves", "rates"
WITHOUT_A_MODEL = (CURVES, RATES)
STRATIFIED = ("cox", "fine-gray")
TIMED = (*STRATIFIED, "flexible", *WITHOUT_A_MODEL)
WITH_A_BASELINE = (*STRATIFIED, "flexible", "ordinal")
WITH_RANDOM_EFFECTS = ("mse", "binomial-logit", "poisson-log")


def registered_models() -> list[str]:
    """Return the name of every loss and likelihood, but for the likelihoods that are only built on those."""
    return list(dict.fromkeys([*LOSSES, *(name for name in LIKELIHOODS if "-" in name)]))


def model_of(seed: int) -> str:
    """Return the seed's model. Seeds take the models in turn, and those with the most options come up more often."""
    turns = [*registered_models(), *WITH_RANDOM_EFFECTS * 2, *["cox-log", CURVES] * 3, "flexible-log", RATES]
    return turns[seed % len(turns)]


def family_of(model: str) -> str:
    """Return the family of a name such as "gamma-log", or the name itself if it has no link."""
    return model.rpartition("-")[0] or model


def link_of(model: str) -> str:
    return model.rpartition("-")[2] if "-" in model else "identity"


def options_that_choose(model: str) -> dict:
    if model in WITHOUT_A_MODEL:
        return {}
    if model == "tweedie-log":
        return {"family": "tweedie", "power": 1.6}
    return {"family": family_of(model), "link": link_of(model)} if "-" in model else {"loss": model}
