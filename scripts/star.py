"""Baird's star: Q-learning diverges, and a target of depth 2 or more converges."""

import mqjax as mq

results = mq.sweep({"problem": "star", "depth": [1, 2, 4], "dtype": "float64"}, out="results/star")
print(mq.summarize(results)[["depth", "diverged", "final", "run_mean"]])
mq.plots.learning_curves(results).figure.savefig("results/star.png", dpi=200)
