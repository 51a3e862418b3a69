"""Two steps from FrozenLake's goal: a tree finds the reward that a young q has barely heard of."""

from pathlib import Path

import jax
import numpy as np

import mqjax as mq

settings = {"problem": "FrozenLake-v1", "env_params": {"is_slippery": False}, "discount": 0.9}
experiment, key = mq.experiment(settings | {"steps": 400}), jax.random.key(0)
q = mq.train(key, experiment).q

names = dict.fromkeys([5, 7, 11, 12], "hole") | {15: "goal"}
ax = mq.plots.tree(
    key,
    experiment.env,
    q,
    10,
    depth=2,
    discount=0.9,
    actions=["left", "down", "right", "up"],
    decimals=2,
    label=lambda state: names.get(int(state), f"square {state}"),
)

lake, shades = ax.inset_axes((0.005, 0.64, 0.135, 0.34)), np.full((16, 3), 0.95)
shades[list(names)], shades[15], shades[10] = (0.6, 0.8, 0.95), (0.6, 0.87, 0.7), (1, 0.78, 0.6)
lake.pcolormesh(shades.reshape(4, 4, 3), edgecolor="white")
for square in range(16):
    x, y = square % 4 + 0.5, square // 4 + 0.5
    lake.text(x, y, names.get(square, square), ha="center", va="center", size=7.5)
lake.set(aspect="equal", ylim=(4, 0))
lake.set_axis_off()

Path("results").mkdir(exist_ok=True)
ax.figure.savefig("results/tree.png", dpi=170)
