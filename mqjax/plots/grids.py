"""Observations that are grids or images, as pictures."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Shaped
from matplotlib import colormaps
from matplotlib.colors import to_rgb

from mqjax.envs.base import Observation
from mqjax.plots.style import COLOURS

_EMPTY = 0.95, 0.95, 0.95
_MOST_NUMBERED = 9  # cells along a side
_OF_2048 = 4, 4, 31  # pgx has a channel for each power of two


class Pictures(NamedTuple):
    colours: Shaped[np.ndarray, "count rows columns rgb"]
    numbers: Shaped[np.ndarray, "count rows columns"] | None = None  # to write where they are not 0


def grid_in(observations: Observation) -> np.ndarray | None:
    """Of stacked observations: their largest part with rows and columns, if there is one."""
    parts = map(np.asarray, jax.tree.leaves(observations))
    grids = [x for x in parts if x.ndim in (3, 4) and min(x.shape[1:3]) > 1]
    return max(grids, key=np.size, default=None)


def pictures(grids: np.ndarray) -> Pictures:
    """Stacked grids share their colours, so that a thing looks the same in each."""
    if grids.ndim == 3 or grids.shape[-1] == 1:
        return _shaded(grids.reshape(grids.shape[:3]))
    if _are_images(grids):
        return Pictures(grids)
    if grids.shape[-1] > len(COLOURS) and ((grids != 0).sum(-1) == 1).all():  # one-hot cells
        colours, numbers = _shaded(kinds := (grids != 0).argmax(-1))
        return Pictures(colours, 2**kinds * (kinds > 0) if grids.shape[1:] == _OF_2048 else numbers)
    return Pictures(_layered(grids != 0))


def _are_images(grids: np.ndarray) -> bool:
    """Three channels of zeros and ones are more likely three kinds of thing."""
    if grids.dtype == np.uint8:
        return grids.shape[-1] in (3, 4) and grids.max() > 1
    is_unit = ((grids >= 0) & (grids <= 1)).all()
    return bool(grids.shape[-1] == 3 and is_unit and ((grids > 0) & (grids < 1)).any())


def _shaded(grids: np.ndarray) -> Pictures:
    grids = np.nan_to_num(grids.astype(float), posinf=0, neginf=0)
    low, high = min(grids.min(), 0), max(grids.max(), 0)
    colours = colormaps["YlGnBu"](0.1 + 0.75 * (grids - low) / (high - low or 1))[..., :3]
    are_whole = (grids % 1 == 0).all() and 1 < high - low < 1e6
    if are_whole or low == 0:
        colours[grids == 0] = _EMPTY
    is_numbered = are_whole and max(grids.shape[1:]) <= _MOST_NUMBERED
    return Pictures(colours, grids.astype(int) if is_numbered else None)


def _layered(present: np.ndarray) -> Float[np.ndarray, "count rows columns 3"]:
    """A colour for each channel. The rarest lie on top, as a ball does on its bricks."""
    count = present.shape[-1]
    palette = np.array(list(map(to_rgb, COLOURS)))
    if count > len(palette):
        palette = colormaps["turbo"](np.linspace(0, 1, count))[:, :3]
    colours = np.full((*present.shape[:3], 3), _EMPTY)
    for channel in np.argsort(-present.sum((0, 1, 2)), kind="stable"):
        colours[present[..., channel]] = palette[channel]
    return colours
