"""Regularized Q-learning beside its rivals on Baird's star, and what the analysis predicts."""

import mqjax as mq

rules = [
    {"rule": "q-learning", "eta": 2},
    {"rule": "regularized-target", "eta": 2},
    {"rule": "truncated-target"},
    {"rule": "coupled"},
    {"rule": "greedy-gq", "learning_rate": 0.05},
]
settings = {"problem": "star", "learning_rate": 0.25, "steps": 3000, "log_points": 3000}
results = mq.sweep(settings | {"variants": rules}, out="results/regularized")
print(*mq.exact.analyze("star", depths=[1])["advice"], sep="\n")

ax = mq.plots.learning_curves(results)
ax.set(xlim=(1, 3000), xscale="log")
ax.figure.savefig("results/regularized.png", dpi=200)
