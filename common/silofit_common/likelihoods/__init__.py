"""What a fit minimises, by name. Code from outside registers its own here, at the server and at every site.

A `Loss` is a function of one row. A `Likelihood` is a function of all of a site's rows, and may have parameters beyond
the design's coefficients. A name of the form FAMILY-LINK is what --family and --link choose. The first of a family has
its default link. Any other loss is for --loss, and any other likelihood is built on one of those.
"""

from typing import Any

from silofit_common.registry import Registry

_HERE = "silofit_common.likelihoods"

LOSSES: Registry[Any] = Registry(
    {
        "mse": f"{_HERE}.residuals:Squared",
        "huber": f"{_HERE}.residuals:Huber",
        "mae": f"{_HERE}.residuals:Absolute",
        "quantile": f"{_HERE}.residuals:Quantile",
        "gaussian-log": f"{_HERE}.glm:LogGaussian",
        "gaussian-inverse": f"{_HERE}.glm:InverseGaussian",
        "binomial-logit": f"{_HERE}.glm:Logistic",
        "binomial-probit": f"{_HERE}.glm:Probit",
        "binomial-log": f"{_HERE}.glm:LogBinomial",
        "multinomial-logit": f"{_HERE}.multinomial:Multinomial",
        "poisson-log": f"{_HERE}.glm:Poisson",
        "poisson-identity": f"{_HERE}.glm:AdditivePoisson",
        "negative-binomial-log": f"{_HERE}.negative_binomial:NegativeBinomialLoss",
        "gamma-inverse": f"{_HERE}.glm:Gamma",
        "gamma-log": f"{_HERE}.glm:LogGamma",
        "gamma-identity": f"{_HERE}.glm:AdditiveGamma",
        "tweedie-log": f"{_HERE}.glm:Tweedie",
    }
)

LIKELIHOODS: Registry[Any] = Registry(
    {
        "loss": f"{_HERE}.likelihood:SumOfLosses",
        "negative-binomial-log": f"{_HERE}.negative_binomial:NegativeBinomial",
        "ordinal-logit": f"{_HERE}.ordinal:ProportionalOdds",
        "cox-log": f"{_HERE}.cox:Cox",
        "flexible-log": f"{_HERE}.flexible:Flexible",
        "fine-gray-log": f"{_HERE}.fine_gray:FineGray",
        "periods": f"{_HERE}.periods:CoxByPeriod",
        "exchangeable": f"{_HERE}.exchangeable:Exchangeable",
    }
)


def plain_losses() -> list[str]:
    """Return the names that --loss takes."""
    return [name for name in LOSSES if "-" not in name]


def families() -> dict[str, list[str]]:
    """Return the names that --family takes, each with its links. The default link is the first."""
    links = {"gaussian": ["identity"]}
    for name in dict.fromkeys([*LOSSES, *LIKELIHOODS]):
        family, _, link = name.rpartition("-")
        if family:
            links.setdefault(family, []).append(link)
    return links
