"""Feature maps for linear q-functions."""

from mqjax.features.base import Features
from mqjax.features.finite import Table, Tabular
from mqjax.features.gaussian import Gaussian

__all__ = ["Features", "Gaussian", "Table", "Tabular"]
