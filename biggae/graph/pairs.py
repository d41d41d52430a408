"""A pair of node numbers packed into one integer, which sorts by the first and then the second."""

import numpy as np


def pack(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    keys = first.astype(np.int64)
    keys <<= 32
    keys |= second
    return keys


def pack_unordered(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return pack(np.minimum(first, second), np.maximum(first, second))


def unpack(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return keys >> 32, keys & 0xFFFFFFFF


def sorted_set(values: np.ndarray) -> np.ndarray:
    """np.unique by sorting, which is many times faster on integers than its hash table."""
    values = np.sort(values)
    return values[np.concatenate([[True], values[1:] != values[:-1]])] if len(values) else values


def locate(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Positions of `keys` in `sorted_keys`, or -1."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    positions = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[positions] == keys, positions, -1)
