"""The experiments of multi Q-learning's paper (arXiv:2309.16819), as sweeps.

Steps, step sizes and discounts are the problems' defaults, which are the paper's.
"""

from typing import Any

DEPTHS = [1, 2, 4]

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
