"""The inverse of a link, as a torch module."""

from collections.abc import Callable

import torch

_TO_MEAN: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "log": torch.exp,
    "logit": torch.sigmoid,
    "probit": torch.special.ndtr,
    "inverse": torch.reciprocal,
}


class ToMean(torch.nn.Module):
    def __init__(self, link: str) -> None:
        super().__init__()
        self.link = link

    def forward(self, eta: torch.Tensor) -> torch.Tensor:
        return _TO_MEAN[self.link](eta)
