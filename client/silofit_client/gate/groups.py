"""The rules on masking: which sums must have it, and how many sites must be in one."""

import hashlib

from silofit_client.gate.policy import Policy
from silofit_client.site import Site
from silofit_common.statistics.masking import Group
from silofit_common.statistics.request import refusal


def check_unmasked(policy: Policy) -> None:
    if policy.require_secure:
        raise refusal("require_secure = true", "the sums would not be masked")


def check_group_size(policy: Policy, members: int) -> None:
    if members < 2:
        raise refusal("min_group", "a masked sum needs at least two sites")
    if members < policy.min_group:
        raise refusal(f"min_group = {policy.min_group}", f"a masked sum would have only {members} sites")


def check_reopening(site: Site, policy: Policy, packed: list[bytes], group: Group) -> bytes:
    """The same sum over two groups shows the sites between them. Returns a mark to keep once this one is opened."""
    question = hashlib.sha256(b"\0".join(packed)).digest()
    members = hashlib.sha256("\0".join(sorted(group.members)).encode()).digest()
    opened = site.memory.recall("opened") if "opened" in site.memory else {}
    if opened.get(question.hex(), members) != members:
        reason = "this sum was already opened over another group of sites. Start a new run with the sites that remain"
        if policy.guards:
            raise refusal("one group", reason, "The difference would show the sites that left or joined.")
    return question + members
