"""The reference backend."""

from silofit_client.design import Design
from silofit_client.training.descent import Descent, Stepper
from silofit_common.arrays import Floats, Ints
from silofit_common.maths.losses import LOSSES
from silofit_common.maths.penalty import shrink


def make_stepper(design: Design, descent: Descent) -> Stepper:
    derivative, size, step = LOSSES[descent.loss].derivative, descent.batch_size, descent.step
    threshold, factor = descent.penalty.proximal_terms(step)
    penalised = descent.penalty.active

    def take_steps(weights: Floats, order: Ints) -> Floats:
        for start in range(0, len(order), size):
            batch = order[start : start + size] if size < len(design) else slice(None)
            z = design.z[batch]
            slopes = derivative(z @ weights - design.y[batch], descent.delta)
            if descent.baseline is not None:
                slopes -= descent.baseline[batch]
            gradient = slopes @ z / size
            if descent.drift is not None:
                gradient += descent.drift
            if descent.mu:
                gradient += descent.mu * (weights - descent.anchor)
            weights = weights - step * gradient
            if penalised:
                weights = shrink(weights, threshold, factor)
        return weights

    return take_steps
