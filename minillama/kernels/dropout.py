"""Dropout for a CPU, where drawing a random number for each element takes a fifth of a step."""

import torch
from torch import Tensor, nn

_INT32_MIN, _INT32_RANGE = -(2**31), 2**32


class MaskDropout(nn.Dropout):
    """Draws one integer for each token and one for each channel, and hashes each pair."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        token_keys, channel_keys = (
            torch.randint(_INT32_MIN, _INT32_MIN + _INT32_RANGE, shape, device=x.device).int()
            for shape in ((*x.shape[:-1], 1), x.shape[-1:])
        )
        # Multiplying by an odd number permutes the 32-bit integers, so each product is uniform.
        keep_mask = token_keys * (channel_keys | 1) >= _INT32_MIN + int(self.p * _INT32_RANGE)
        return x * keep_mask / (1 - self.p)
