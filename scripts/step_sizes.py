"""Tune the step size at each depth, then compare the depths on fresh seeds."""

import mqjax as mq

task = {"problem": "cartpole", "steps": 100_000, "seeds": 16}
tuning = task | {"depth": [1, 2, 4], "learning_rate": [0.003, 0.01, 0.03, 0.1, 0.3]}
print(mq.plan(tuning, "results/step-sizes"))
results = mq.sweep(tuning, "results/step-sizes")
ax = mq.plots.sensitivity(results, "learning_rate", statistic="run_mean")
ax.figure.savefig("results/step-sizes.pdf")

ranked = mq.summarize(results).sort_values(["diverged", "run_mean"], ascending=[True, False])
best = ranked.drop_duplicates("depth")[["depth", "learning_rate"]].to_dict("records")
fresh = mq.sweep(task | {"first_seed": 1000, "variants": best}, "results/step-sizes")
differences = mq.compare(fresh, baseline={"depth": 1})
print(differences[["depth", "learning_rate", "run_mean", "run_mean_low", "run_mean_high"]])
