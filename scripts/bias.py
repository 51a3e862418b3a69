"""The bias of the sampled target rises with depth and falls with breadth."""

import matplotlib.pyplot as plt

import mqjax as mq

figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
panels = {"depth": [1, 2, 3, 4]}, {"depth": 4, "breadth": [1, 2, 4, 8]}
for ax, panel in zip(axes, panels, strict=True):
    results = mq.sweep({"problem": "bias", **panel}, out="results/bias")
    print(mq.summarize(results, "q_bias")[["depth", "breadth", "final"]])
    mq.plots.learning_curves(results, "q_bias", ax)
figure.savefig("results/bias.png", dpi=200)
