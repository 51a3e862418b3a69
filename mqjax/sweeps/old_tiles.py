"""Weights in format 1 that belong to other tiles than their settings now build."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mqjax.features.tile import coprime_displacement, odd_displacement


def warn(configs: Mapping[str, tuple[dict[str, Any], int]]) -> None:
    """`configs` has the settings and the number of features of each tile coding, by id."""
    affected = defaultdict(list)
    for config_id, (settings, size) in configs.items():
        bins, tilings = settings["bins"], settings["tilings"]
        dimensions = round(math.log(size / tilings, bins + 1))
        if (old := odd_displacement(dimensions)) != coprime_displacement(dimensions, tilings):
            affected[f"bins={bins}, tilings={tilings}, displacement={old}"].append(config_id)
    for arguments, config_ids in affected.items():
        logging.getLogger("mqjax").warning(
            f"The weights of {', '.join(sorted(config_ids))} are for tiles that their settings no "
            "longer build, so q.with_weights would give wrong values. With tile = "
            "mq.experiment(settings).q.features, use "
            f"mq.LinearQ(mq.features.Tile(tile.low, tile.high, {arguments}), weights)"
        )
