"""The reference backend."""

from silofit_client.training.descent import Descent, Stepper
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.maths.penalty import shrink


def make_stepper(design: Block, descent: Descent) -> Stepper:
    gradient_of = descent.loss.gradient
    size = descent.batch_size
    penalised = descent.penalty.active
    usual = descent.penalty.proximal_terms(descent.step) if penalised else ()
    whole = size >= len(design)

    def take_steps(coefficients: Floats, order: Ints) -> Floats:
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            z, y = (design.z, design.y) if whole else (design.z.take(batch, axis=0), design.y[batch])
            eta = z @ coefficients if coefficients.ndim == 1 else coefficients @ z.T
            slopes = gradient_of(y, eta if design.offset is None else eta + design.offset[batch])
            if descent.baseline is not None:
                slopes -= descent.baseline[..., batch]
            if design.row_weights is not None:
                slopes *= design.row_weights[batch]
            gradient = slopes @ z / len(y)
            step = descent.step * (len(y) / size)
            if descent.drift is not None:
                gradient += descent.drift
            if descent.mu:
                gradient += descent.mu * (coefficients - descent.anchor)
            coefficients = coefficients - step * gradient
            if penalised:
                coefficients = shrink(
                    coefficients, *(usual if len(y) == size else descent.penalty.proximal_terms(step))
                )
        return coefficients

    return take_steps
