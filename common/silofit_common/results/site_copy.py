"""The model that a site receives. It holds no other site's own figures."""

import numpy as np

from silofit_common.results.model import Covariance, ModelFile, SiteRecord


def shared_copy(model: ModelFile) -> ModelFile:
    """For any site. Of each site it keeps the counts of rows and rounds."""
    counts = {"rows", "dropped", "held_out", "rounds", "unmatched", "excluded", "least"}
    sites = {name: SiteRecord(**record.model_dump(include=counts)) for name, record in model.sites.items()}
    notes = [note for note in model.notes if not any(f"'{name}'" in note for name in model.sites)]
    pooled = {name: each.model_copy(update={"sites": {}, "without": {}}) for name, each in model.heterogeneity.items()}
    # A transfer model's only errors are the learner's own.
    return model.model_copy(
        update={"sites": sites, "notes": notes, "heterogeneity": pooled}
        | ({"test_metrics": None} if model.trust is not None else {})
    )


def with_own_intercept(model: ModelFile, site: str) -> ModelFile:
    """A site's intercept tells its mean, so each gets its own alone."""
    if random := model.random_effects:
        own = {name: each for name, each in random.sites.items() if name == site}
        return model.model_copy(update={"random_effects": random.model_copy(update={"sites": own})})
    intercepts = model.site_intercepts or {}
    others = {f"(intercept {name})" for name in intercepts if name != site}
    copy = model.model_copy(update={"site_intercepts": {name: intercepts[name] for name in intercepts if name == site}})
    if model.covariance and model.inference and model.standard_errors:
        kept = [index for index, name in enumerate(model.covariance.terms) if name not in others]
        raw, centred = (
            np.array(each)[np.ix_(kept, kept)].tolist()
            for each in (model.covariance.matrix, model.inference.centred_covariance)
        )
        copy.covariance = Covariance(terms=[model.covariance.terms[index] for index in kept], matrix=raw)
        copy.inference = model.inference.model_copy(update={"centred_covariance": centred})
        copy.standard_errors = {name: error for name, error in model.standard_errors.items() if name not in others}
    return copy
