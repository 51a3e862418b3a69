"""w → 2w: Q-learning diverges, and a target of depth 2 or more converges."""

import mqjax as mq

results = mq.sweep({"problem": "two-state", "depth": [1, 2, 4]}, out="results/two-state")
print(mq.summarize(results)[["depth", "diverged", "final", "run_mean"]])
mq.plots.learning_curves(results).figure.savefig("results/two-state.png", dpi=200)
