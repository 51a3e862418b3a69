"""Feature maps for linear q-functions. Subclass `Dense` or `Sparse` for one of your own."""

from mqjax.features.base import Features
from mqjax.features.dense import Dense, Function
from mqjax.features.finite import Table, Tabular
from mqjax.features.fourier import Fourier
from mqjax.features.gaussian import Gaussian
from mqjax.features.polynomial import Polynomial
from mqjax.features.sparse import Sparse
from mqjax.features.tile import Tile
from mqjax.features.tuples import Tuples

__all__ = [
    "Dense",
    "Features",
    "Fourier",
    "Function",
    "Gaussian",
    "Polynomial",
    "Sparse",
    "Table",
    "Tabular",
    "Tile",
    "Tuples",
]
