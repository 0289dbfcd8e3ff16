"""A matrix product with a fixed weight, as a backend builds it."""

from collections.abc import Callable

import torch

Linear = Callable[[torch.Tensor], torch.Tensor]  # [token, input] to [token, output]
Transform = Callable[[torch.Tensor], torch.Tensor]  # any other function of each token's row
