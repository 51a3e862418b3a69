"""Acrobot with 4,096 Gaussian features: every depth gets there, and deeper ones sooner."""

import matplotlib.pyplot as plt

import mqjax as mq

results = mq.sweep({"problem": "acrobot", "depth": [1, 2, 4]}, out="results/acrobot")
print(mq.summarize(results)[["depth", "diverged", "final", "run_mean"]])

figure, (left, right) = plt.subplots(
    1, 2, figsize=(9, 3.5), width_ratios=(2, 1), layout="constrained"
)
mq.plots.learning_curves(results, ax=left)
mq.plots.run_means(results, ax=right)
figure.savefig("results/acrobot.png", dpi=200)
