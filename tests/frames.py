"""Tables of results with real settings and made-up values, so that nothing is trained."""

import numpy as np
import pandas as pd

from mqjax.sweeps.grid import expand
from mqjax.sweeps.tables import Runs, to_frame

SEEDS, ROWS = 2, 3


def results(settings, **columns):
    """Each column is one value, or a list of them by config; a value broadcasts to [seed, row]."""
    configs = expand(settings).configs
    steps = np.arange(1, ROWS + 1)
    fixed = {"step": steps, "simulator_calls": steps, "seconds": 0.5 * steps}
    columns = fixed | {"weight_norm": 1.0, "diverged": False} | columns
    batches, described = [], {}
    for index, (name, config) in enumerate(configs.items()):
        own = {key: one[index] if isinstance(one, list) else one for key, one in columns.items()}
        arrays = {
            key: np.broadcast_to(one, (SEEDS, ROWS)) for key, one in own.items() if one is not None
        }
        described[name] = config.settings.model_dump() | {"problem_id": config.problem.fingerprint}
        batches.append(Runs([(name, seed) for seed in range(SEEDS)], described, arrays))
    return to_frame(batches, described)


def ranks(summary):
    return [None if pd.isna(rank) else rank for rank in summary["rank"]]


def legend(holder):
    """The labels of a figure's or an Axes' legend, each on one line."""
    box = holder.legends[0] if hasattr(holder, "legends") else holder.get_legend()
    return [text.get_text().replace("\n", " ") for text in box.texts]
