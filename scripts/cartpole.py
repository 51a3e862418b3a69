"""CartPole on grids of 2 and 4 bins: every depth gets there, and deeper ones sooner."""

import matplotlib.pyplot as plt

import mqjax as mq

settings = {"problem": "cartpole", "bins": [2, 4], "depth": [1, 2, 4], "seeds": 32}
results = mq.sweep(settings, out="results/cartpole")
print(mq.summarize(results)[["bins", "depth", "final", "run_mean"]])

figure, rows = plt.subplots(2, 2, figsize=(9, 6.5), width_ratios=(2, 1), layout="constrained")
for (bins, runs), (left, right) in zip(results.groupby("bins"), rows, strict=True):
    mq.plots.learning_curves(runs, ax=left).set_title(f"{bins} bins")
    mq.plots.run_means(runs, ax=right)
figure.savefig("results/cartpole.png", dpi=200)
