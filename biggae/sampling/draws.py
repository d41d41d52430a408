"""A step's random numbers. They follow from the seed, the rank and the step, on any device."""

import numpy as np
from torch import Tensor

from biggae.kernels.hashing import random_bits


def key_of(*numbers: int) -> int:
    return int(np.random.default_rng(numbers).integers(2**62))


class Draws:
    def __init__(self, key: Tensor, most: int) -> None:
        """`most` is how often it may be asked."""
        self._keys = iter(random_bits(key, most))

    def key(self) -> Tensor:
        return next(self._keys)

    def bits(self, count: int) -> Tensor:
        """Numbers of 53 bits each."""
        return random_bits(self.key(), count)
