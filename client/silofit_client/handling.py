"""From a request to the parts of an answer, with the checks that every request passes on the way in and out."""

import numpy as np

from silofit_client.answers import ANSWERS
from silofit_client.masking import offer_key
from silofit_client.site import Site
from silofit_common.crypto import ring
from silofit_common.errors import InputError
from silofit_common.limits import MAX_MESSAGE_BYTES
from silofit_common.protocol import PROTOCOL
from silofit_common.protocol.flower import Parts
from silofit_common.protocol.request import Fault, FaultError, PlanRequest, Request
from silofit_common.protocol.survey import Below, Means, Spread
from silofit_common.protocol.training import Gram


def check_protocol(parts: Parts) -> None:
    if parts.get("protocol") != [str(PROTOCOL).encode()]:
        raise FaultError("input", f"it speaks protocol {PROTOCOL} and the server another. Install one version on both")


def answer_parts(site: Site, request: Request, masked: bool) -> Parts:
    if request.size * (ring.SLOT_BYTES if masked else 8) > MAX_MESSAGE_BYTES:
        raise FaultError("input", "the answer would be over the message limit")
    if request.size and not masked and not _is_own_block(site, request):
        site.policy.check_unmasked()
    with np.errstate(all="ignore"):
        answer = ANSWERS[type(request)](site, request)
    parts: Parts = {}
    if request.size:
        vector = request.flatten(answer.sums)
        if not (np.abs(vector) < ring.LARGEST).all():
            raise FaultError("diverged", "its result is not finite, or is too large to add up")
        parts["sums"] = [vector.astype("<f8", copy=False).tobytes()]
    if answer.clear is not None:
        parts["clear"] = answer.clear.pack()
    digest = answer.digest
    if request.size and isinstance(request, PlanRequest):
        digest = site.rows(request.plan.selection).digest
    if digest is not None:
        parts["digest"] = [digest.encode()]
    if answer.offer_key:
        parts["key"] = offer_key(site)
    return parts


def _is_own_block(site: Site, request: Request) -> bool:
    """In a vertical or transfer run, nobody else has this party's columns, so their sums cannot be masked."""
    joined = isinstance(request, PlanRequest) and request.plan.selection.id_column is not None
    if joined:
        site.memory.recall("matched")
    return joined and isinstance(request, Means | Spread | Below | Gram)


def fault_for(site: Site, error: Exception) -> Fault:
    """What the server is told about an error. Anything that might quote a row is shown only here."""
    if isinstance(error, FaultError):
        fault, local = error.fault, error.local
    elif isinstance(error, InputError):
        fault, local = Fault(kind="input", text="its table or its settings cannot be used"), str(error)
    else:
        fault = Fault(kind="error", text=f"it could not answer the request ({type(error).__name__})")
        local = f"{type(error).__name__}: {str(error)[:500]}"
    if fault.kind == "refused":
        site.complain(f"Refused, by {fault.text}.")
    if local:
        site.complain(f"At '{site.name}': {local}" if fault.kind == "refused" else local)
    return fault
