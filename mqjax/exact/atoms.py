"""Discrete distributions of targets, with the three operations that a tree applies to them."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np


class TooManyOutcomes(Exception):
    """Enumeration would take too long, so the target has to be simulated."""


class Atoms(NamedTuple):
    """Sorted distinct values with their probabilities. `exact` is false once any were binned."""

    values: np.ndarray
    weights: np.ndarray
    exact: bool = True

    @property
    def mean(self) -> float:
        return float(self.weights @ self.values)

    @property
    def variance(self) -> float:
        return float(self.weights @ (self.values - self.mean) ** 2)


def mixture(parts: Sequence[Atoms], shares: Sequence[float]) -> Atoms:
    weights = [share * part.weights for part, share in zip(parts, shares, strict=True)]
    values = np.concatenate([part.values for part in parts])
    return _merged(values, np.concatenate(weights), all(part.exact for part in parts))


def maximum(parts: Sequence[Atoms]) -> Atoms:
    """Of independent variables: their distribution functions multiply."""
    values = np.unique(np.concatenate([part.values for part in parts]))
    below = (
        np.r_[0, p.weights.cumsum()][np.searchsorted(p.values, values, "right")] for p in parts
    )
    weights = np.diff(reduce(np.multiply, below), prepend=0)
    return _merged(values, weights, all(part.exact for part in parts))


def average(one: Atoms, draws: int, most: int) -> Atoms:
    """The mean of independent draws. An operand of more than `most` atoms is binned first."""

    def added(first: Atoms, second: Atoms) -> Atoms:
        first, second = binned(first, most), binned(second, most)
        values = np.add.outer(first.values, second.values).ravel()
        weights = np.outer(first.weights, second.weights).ravel()
        return _merged(values, weights, first.exact and second.exact)

    total = one
    for digit in f"{draws:b}"[1:]:
        total = added(total, total)
        total = added(total, one) if digit == "1" else total
    return total._replace(values=total.values / draws)


def _merged(values: np.ndarray, weights: np.ndarray, exact: bool) -> Atoms:
    """Join values that differ only by rounding."""
    order = np.argsort(values)
    values, weights = values[order], weights[order]
    return _centroids(
        values,
        weights,
        np.cumsum(np.diff(values, prepend=values[0]) > 1e-13 * abs(values).max()),
        exact,
    )


def binned(atoms: Atoms, bins: int) -> Atoms:
    if len(atoms.values) <= bins:
        return atoms
    place = (atoms.values - atoms.values[0]) / np.ptp(atoms.values)
    return _centroids(atoms.values, atoms.weights, (place * (bins - 1)).astype(int), exact=False)


def _centroids(values: np.ndarray, weights: np.ndarray, groups: np.ndarray, exact: bool) -> Atoms:
    mass = np.bincount(groups, weights)
    kept = mass > 1e-200
    return Atoms(np.bincount(groups, weights * values)[kept] / mass[kept], mass[kept], exact)
