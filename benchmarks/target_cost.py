"""Draw docs/target-cost.png: python benchmarks/target_cost.py"""

from pathlib import Path

from mqjax.plots.bench import draw
from mqjax.reports import bench

grid = bench.grid(["cartpole", "acrobot", "star"], depth=range(1, 8), breadth=[1, 2, 4])
table = bench.tabulate(bench.measure(grid.configs.values()))
print(table.to_string())
draw(table).savefig(Path(__file__).parents[1] / "docs" / "target-cost.png", dpi=110)
