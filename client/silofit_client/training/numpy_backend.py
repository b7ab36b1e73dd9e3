"""The reference backend."""

from silofit_client.design.matrix import Block
from silofit_client.training.descent import Descent, Stepper
from silofit_common.arrays import Floats, Ints
from silofit_common.maths.penalty import shrink


def make_stepper(design: Block, descent: Descent) -> Stepper:
    gradient_of, size, penalised = descent.loss.gradient, descent.batch_size, descent.penalty.active
    usual = descent.penalty.proximal_terms(descent.step) if penalised else ()
    whole = size >= len(design)

    def take_steps(weights: Floats, order: Ints) -> Floats:
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            z, y = (design.z, design.y) if whole else (design.z.take(batch, axis=0), design.y[batch])
            slopes = gradient_of(y, z @ weights if design.offset is None else z @ weights + design.offset[batch])
            if descent.baseline is not None:
                slopes -= descent.baseline[batch]
            if design.w is not None:
                slopes *= design.w[batch]
            gradient, step = slopes @ z / len(y), descent.step * (len(y) / size)
            if descent.drift is not None:
                gradient += descent.drift
            if descent.mu:
                gradient += descent.mu * (weights - descent.anchor)
            weights = weights - step * gradient
            if penalised:
                weights = shrink(weights, *(usual if len(y) == size else descent.penalty.proximal_terms(step)))
        return weights

    return take_steps
