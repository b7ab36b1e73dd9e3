"""The same objective, differentiated by autograd, on a CPU or a GPU."""

import numpy as np
import torch

from silofit_client.training.descent import Descent, Stepper
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.errors import InputError


def make_stepper(design: Block, descent: Descent) -> Stepper:
    def tensor(array: Floats | Ints) -> torch.Tensor:
        return torch.as_tensor(np.require(array, requirements="W"), device=descent.device)

    try:
        z = tensor(design.z)
        y = tensor(design.y)
        anchor = tensor(descent.anchor)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"torch cannot use --device {descent.device}: {str(error).splitlines()[0]}") from None
    baseline, w, offset = (
        None if v is None else tensor(v) for v in (descent.baseline, design.row_weights, design.offset)
    )
    drift = torch.zeros_like(anchor) if descent.drift is None else tensor(descent.drift)
    l1 = tensor(descent.penalty.l1)
    l2 = tensor(descent.penalty.l2)

    def take_steps(start: Floats, order: Ints) -> Floats:
        coefficients = tensor(start)
        for batch in tensor(order).split(descent.batch_size):
            coefficients = coefficients.detach().requires_grad_()
            fitted = z[batch] @ coefficients if offset is None else z[batch] @ coefficients + offset[batch]
            if w is not None:  # the same values, with each row's gradient times its weight
                fitted = fitted.detach() + w[batch] * (fitted - fitted.detach())
            total = descent.loss.in_torch(y[batch], fitted)
            if baseline is not None:
                total = total - baseline[batch] @ fitted
            objective = (
                total / len(batch) + drift @ coefficients + descent.mu / 2 * (coefficients - anchor).square().sum()
            )
            [gradient] = torch.autograd.grad(objective, coefficients)
            step = descent.step * len(batch) / descent.batch_size
            moved = coefficients.detach() - step * gradient
            coefficients = (moved - moved.clamp(-step * l1, step * l1)) / (1 + 2 * step * l2)
        return np.asarray(coefficients.cpu().numpy())

    return take_steps
