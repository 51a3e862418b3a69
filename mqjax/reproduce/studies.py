"""Our own experiments on what lies past the papers, as data. `tuning` runs them."""

from typing import Any, NamedTuple

SEEDS = 10
TUNING_SEEDS = {"first_seed": 1_000_000, "seeds": 4}


class Comparison(NamedTuple):
    """Arms that share their other settings. Each arm gets the best of the same step sizes."""

    title: str
    settings: dict[str, Any]
    arms: list[dict[str, Any]]
    rates: list[float]
    metric: str = "episode_return"

    @property
    def varied(self) -> list[str]:
        return list(dict.fromkeys(name for arm in self.arms for name in arm))


_DEPTHS = [{"depth": depth} for depth in (1, 2, 4)]
_MODELS: list[dict[str, Any]] = [{"depth": 1}, {"depth": 4}, {"depth": 4, "model": "learned"}]
_ESTIMATORS: list[dict[str, Any]] = [
    {"depth": 1},
    {"depth": 4},
    {"depth": 4, "estimator": "double"},
]
_DECAYING = {"breadth": 2, "schedule": "decaying", "steps": 200_000}
_LINEAR_RATES = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]
_STAR = {"problem": "star", "steps": 50_000}
_LAKE = {"problem": "FrozenLake8x8-v1", "discount": 0.99, "breadth": 3, "steps": 500_000}
_LAKE_RATES = [0.01, 0.03, 0.1, 0.3]


def _samplings(depth: int) -> list[dict[str, Any]]:
    kinds = "independent", "common", "stratified"
    return [{"depth": 1}, *({"depth": depth, "sampling": kind} for kind in kinds)]


STUDIES: dict[str, list[Comparison]] = {
    "beam": [
        Comparison(
            "MountainCar, tile coding",
            {"problem": "MountainCar-v0", "steps": 100_000},
            [{"depth": 1}, {"depth": 4}, {"depth": 8, "beam": 2}, {"depth": 32, "beam": 2}],
            [0.03, 0.1, 0.3, 0.6, 1.0],
        )
    ],
    "double": [
        # Smaller steps than these stop short of the limit, which would hide its bias.
        Comparison(title, _DECAYING | {"problem": problem}, _ESTIMATORS, [0.1, 0.3, 1.0], "q_bias")
        for title, problem in [("Actions that tie", "bias"), ("A close call", "close-call")]
    ],
    "sampling": [
        Comparison(
            "Actions that tie",
            _DECAYING | {"problem": "bias"},
            _samplings(4),
            [0.1, 0.3, 1.0],
            "q_bias",
        ),
        Comparison("FrozenLake 8×8, from all pairs", _LAKE, _samplings(3), _LAKE_RATES, "q_error"),
        Comparison(
            "FrozenLake 8×8, from play",
            _LAKE | {"source": "replay", "eval_episodes": 50, "log_points": 25},
            _samplings(3),
            _LAKE_RATES,
            "eval_return",
        ),
    ],
    "learned": [
        Comparison("Baird's star", _STAR, _MODELS, _LINEAR_RATES, "q_error"),
        Comparison("CartPole", {"problem": "cartpole"}, _MODELS, _LINEAR_RATES),
    ],
    "dqn": [
        Comparison(title, {"problem": title, "features": "network", "steps": steps}, _DEPTHS, rates)
        for title, steps, rates in [
            ("CartPole", 50_000, [5e-5, 1e-4, 2e-4, 5e-4, 1e-3]),
            ("Acrobot", 30_000, [3e-4, 1e-3, 3e-3, 1e-2]),
        ]
    ],
    "width": [
        Comparison(title, {"problem": "cartpole", "width": 0.35, "norm": norm}, _DEPTHS, rates)
        for title, norm, rates in [
            ("Narrow Gaussians, at the paper's step size", "euclidean", [0.03]),
            ("The same, scaled to sum to 1", "sum", [0.03]),
            ("Narrow Gaussians, with tuned step sizes", "euclidean", _LINEAR_RATES),
            ("The same, scaled to sum to 1", "sum", _LINEAR_RATES),
        ]
    ],
}
