"""Operations on ragged lists that lie in one flat array."""

import numpy as np


def ranges(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[2, 1] -> [0, 0, 1] and [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def sorted_with_order(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of int64 keys of at least 0. Sorting each with its place in its low bits is far quicker than an argsort."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        order = np.argsort(keys, kind="stable")
        return keys[order], order
    packed = np.sort(keys << bits | np.arange(len(keys)))
    return packed >> bits, packed & ((1 << bits) - 1)


def log_sums(places: np.ndarray, log_values: np.ndarray, size: int) -> np.ndarray:
    """[size]. An answer's probability is far below the smallest float, so each place has a scale of its own."""
    scales = np.full(size, np.finfo(float).min)
    np.maximum.at(scales, places, log_values)
    return scales + np.log(np.bincount(places, np.exp(log_values - scales[places]), size))
