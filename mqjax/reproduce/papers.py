"""The experiments of the two papers (arXiv:2309.16819 and arXiv:2202.05404), as sweeps.

What is left out is the problem's default, which is the first paper's setting.
"""

from typing import Any

DEPTHS = [1, 2, 4]

# The second paper's η, and its steps: a fast one of 0.25, and a slow one of 0.05.
RULES: list[dict[str, Any]] = [
    {"rule": "q-learning", "eta": 2, "learning_rate": 0.25},
    {"rule": "regularized-target", "eta": 2, "learning_rate": 0.25, "second_rate": 0.05},
    {"rule": "truncated-target", "learning_rate": 0.25},
    {"rule": "coupled", "learning_rate": 0.25, "second_rate": 0.05},
    {"rule": "greedy-gq", "learning_rate": 0.05, "second_rate": 0.25},
]

# Neither cure, depth, η and both, on problems where weight decay does not pull towards q*.
CURES: dict[str, list[dict[str, Any]]] = {
    "no-solution": [{}, {"depth": 4}, {"eta": 0.5}, {"depth": 4, "eta": 0.2}],
    "bias": [{}, {"depth": 4}, {"eta": 0.03}, {"depth": 4, "eta": 0.03}],
}

SWEEPS: dict[str, dict[str, Any]] = {
    "two-state": {"problem": "two-state", "depth": DEPTHS},
    # In float32, rounding stops the error at 1e-4.
    "star": {"problem": "star", "depth": DEPTHS, "dtype": "float64"},
    "bias": {
        "problem": "bias",
        "variants": [
            {"depth": [1, 2, 3, 4]},
            {"depth": 4, "breadth": [1, 2, 4, 8]},
            # Ours: with decaying steps, the bias has a limit that is known exactly.
            {
                "depth": [1, 2, 3, 4],
                "breadth": [1, 2, 4, 8],
                "schedule": "decaying",
                "steps": 500_000,
            },
        ],
    },
    "cartpole": {"problem": "cartpole", "bins": [2, 4], "depth": DEPTHS, "seeds": 32},
    "acrobot": {"problem": "acrobot", "depth": DEPTHS},
    "regularized": {
        "dtype": "float64",
        "variants": [
            {"problem": ["two-state", "star"], "steps": 3000, "log_points": 3000} | rule
            for rule in RULES
        ]
        + [
            {"problem": problem, "steps": 100_000, "log_points": 10_000, "schedule": "decaying"}
            | cure
            for problem, cures in CURES.items()
            for cure in cures
        ],
    },
}

# Final returns at DEPTHS, by problem and bins, read off the paper's Figures 6 and 7.
FINAL_RETURNS = {
    ("cartpole", 2): (27, 202, 226),
    ("cartpole", 4): (175, 222, 254),
    ("acrobot", 4): (-338, -231, -143),
}

# q − q* on `bias` where the expected update is zero, at depths 1 to 4, by breadth.
EXACT_BIAS = {
    1: (0, 1.066, 1.672, 2.044),
    2: (0, 0.799, 1.183, 1.392),
    4: (0, 0.583, 0.821, 0.943),
    8: (0, 0.419, 0.574, 0.651),
}
