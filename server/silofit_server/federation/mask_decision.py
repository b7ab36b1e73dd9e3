"""Whether a run is masked. That is decided before any data is sent, and never changes."""

from collections.abc import Mapping

from silofit_common.errors import InputError
from silofit_common.limits import SMALLEST_GROUP
from silofit_common.names import counted
from silofit_common.spec.analyses import Analysis
from silofit_common.statistics.request import Fault
from silofit_server.federation.federation import RefusalError


def reason_not_to_mask(
    analysis: Analysis, sites: int, inline: bool, allow_pairs: bool = True, takes_a_mean: bool = False
) -> str | None:
    """Return why the sums go unmasked, if they do.

    `allow_pairs` is false if a `min_group` rules out a sum of two. `takes_a_mean` is true if the server has found that
    the user's own strategy needs only a total, which a site cannot know.
    """
    if analysis.joined:
        return None
    picked = analysis.picked(sites)
    fewest = analysis.fewest_in_a_sum(sites)
    if analysis.why_each_update and not takes_a_mean:
        return analysis.why_each_update
    if analysis.secure == "off":
        return "--secure is off"
    if analysis.secure == "on":
        if picked < 2:
            raise InputError("--secure on needs at least two sites in every sum. Add sites, or raise --fraction.")
        return None
    if inline and not analysis.noise:  # masks let the sites share their noise
        return "every site runs inside this process, so there is nobody to hide from"
    if fewest < SMALLEST_GROUP:
        return f"a sum could have only {counted(fewest, 'site')}, and masking needs {SMALLEST_GROUP}"
    if fewest == SMALLEST_GROUP and not allow_pairs:
        return "a sum could have only 2 sites, and a site's min_group asks for more"
    return None


def smallest_group(analysis: Analysis, min_groups: Mapping[str, int]) -> int:
    """Return the fewest sites that a masked sum may have, given each remaining site's policy."""
    picked = analysis.picked(len(min_groups))
    reason = f"a masked sum would have only {counted(picked, 'site')}"
    if picked < SMALLEST_GROUP:
        raise InputError(
            f"With the sites that remain, {reason}. A masked run never falls back to the clear: leave the others out "
            "from the start, raise --fraction, or use --secure off."
        )
    if unmet := {
        site: Fault(kind="refused", text=f"min_group = {n}: {reason}") for site, n in min_groups.items() if n > picked
    }:
        raise RefusalError(unmet)
    return max(SMALLEST_GROUP, *min_groups.values())
