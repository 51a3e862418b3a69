"""Named defaults, which other settings override."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Preset(NamedTuple):
    always: dict[str, Any]
    for_networks: dict[str, Any]  # a linear q keeps its own step size, optimiser and batch
    features: str | None = "network"  # None keeps those that the problem would have anyway
    acts_by_tree: bool = False  # whether `act_depth` follows `depth`, so that one tree serves both
    # More, from whether the environment is deterministic, and its number of actions.
    suiting: Callable[[bool, int], dict[str, Any]] = lambda *_: {}


# Gallici and others, arXiv:2407.04811, for MinAtar.
_PQN_PLAY = {"source": "rollouts", "rule": "q-learning", "trace": 0.65}
_PQN_NETWORK = {
    "actors": 128,
    "horizon": 32,
    "epochs": 2,
    "batch_size": 128,
    "layer_norm": True,
    "optimizer": "radam",
    "gradient_clip": 10.0,
    "learning_rate": 0.0005,
    "schedule": "linear",
    "epsilon_fraction": 0.1,
    "steps": 2_000_000,
}
_TREE = {"learn_from": "all", "sampling": "common"}
_MOST_LEAVES = 9  # for each step of play: about what it costs a network to learn from that step


def _tree_suiting(is_deterministic: bool, actions: int) -> dict[str, Any]:
    if not is_deterministic:  # where a return needs one more tree, and a second level adds bias
        return {"trace": 0.0}
    return {"depth": 2} if actions**2 <= _MOST_LEAVES else {}


PRESETS = {
    "dqn": Preset({"source": "replay", "rule": "target-network", "store": "transitions"}, {}),
    "pqn": Preset(_PQN_PLAY, _PQN_NETWORK),
    "lookahead": Preset(
        _PQN_PLAY | _TREE,
        _PQN_NETWORK | {"learning_rate": 0.008, "steps": 614_400},
        features=None,
        acts_by_tree=True,
        suiting=_tree_suiting,
    ),
}
