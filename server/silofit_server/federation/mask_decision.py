"""Whether a run is masked. That is decided before any data is sent, and never changes."""

from collections.abc import Mapping

from silofit_common.errors import InputError
from silofit_common.job import Job
from silofit_common.names import counted
from silofit_common.protocol.request import Fault
from silofit_server.federation.federation import RefusalError

AUTO_GROUP = 3  # in a sum of two, each site could work out the other's part


def reason_not_to_mask(job: Job, sites: int, inline: bool) -> str | None:
    if job.joined:
        return None
    picked = job.picked(sites)
    fewest = picked if job.exact else min(picked, job.min_sites or picked)
    if job.sees_updates:
        return f"--aggregate {job.aggregate} shows the server each site's update"
    if job.secure == "off":
        return "--secure is off"
    if job.secure == "on":
        if picked < 2:
            raise InputError("--secure on needs at least two sites in every sum. Add sites, or raise --fraction.")
        return None
    if inline and not job.epsilon:  # masks let the sites share their noise
        return "every site runs inside this process, so there is nobody to hide from"
    if fewest < AUTO_GROUP:
        return f"a sum could have only {counted(fewest, 'site')}, and masking needs {AUTO_GROUP}"
    return None


def smallest_group(job: Job, min_groups: Mapping[str, int]) -> int:
    """The fewest sites that a masked sum may have, given each remaining site's policy."""
    picked, floor = job.picked(len(min_groups)), AUTO_GROUP if job.secure == "auto" else 2
    reason = f"a masked sum would have only {counted(picked, 'site')}"
    if picked < floor:
        raise InputError(
            f"With the sites that remain, {reason}. A masked run never falls back to the clear: leave the others out "
            "from the start, raise --fraction, or use --secure off."
        )
    if unmet := {
        site: Fault(kind="refused", text=f"min_group = {n}: {reason}") for site, n in min_groups.items() if n > picked
    }:
        raise RefusalError(unmet)
    return max(floor, *min_groups.values())
