"""Means and interquartile means over seeds, with 95% percentile bootstrap intervals."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000


class Estimate(NamedTuple):
    """Infinite values carry through. One seed has no interval, and NaN no estimate."""

    value: float
    low: float
    high: float

    def named(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def mean(values: ArrayLike) -> Estimate:
    return _trimmed_mean(values, 0)


def interquartile_mean(values: ArrayLike) -> Estimate:
    """The mean of the middle half (Agarwal et al., arXiv:2108.13264)."""
    return _trimmed_mean(values, 0.25)


def band(curves: np.ndarray) -> np.ndarray:
    """The lower and upper ends for the mean of each row of finite values, one per seed."""
    seeds = curves.shape[1]
    if seeds < 2:
        return np.full((2, len(curves)), np.nan)
    counts = np.stack([np.bincount(resample, minlength=seeds) for resample in _resamples(seeds)])
    return _ends(counts @ curves.T / seeds)


def _trimmed_mean(values: ArrayLike, share: float) -> Estimate:
    ordered = np.sort(np.asarray(values, float))
    if not len(ordered) or np.isnan(ordered).any():
        return Estimate(np.nan, np.nan, np.nan)
    cut = int(share * len(ordered))
    middle = slice(cut, len(ordered) - cut)
    with np.errstate(invalid="ignore", over="ignore"):
        if len(ordered) == 1:
            return Estimate(ordered[0], np.nan, np.nan)
        resampled = ordered[_resamples(len(ordered))[:, middle]].mean(1)
        return Estimate(ordered[middle].mean(), *_ends(resampled))


def _ends(resampled: np.ndarray) -> np.ndarray:
    return np.quantile(resampled, [0.025, 0.975], axis=0, method="inverted_cdf")


@lru_cache(maxsize=2)
def _resamples(seeds: int) -> np.ndarray:
    """Fixed, so that a report repeats; and sorted, so that sorted values stay sorted."""
    return np.sort(
        np.random.default_rng(0).integers(seeds, size=(RESAMPLES, seeds), dtype=np.int32)
    )
