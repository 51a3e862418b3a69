"""The J rows of compare.py: targets inside a caller's `jit`, beside a plain recursion."""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import gymnax
import jax
import numpy as np
import timing
from peers import own_loop

import mqjax as mq


class Row(NamedTuple):
    env_id: str
    roots: int
    depth: int
    breadth: int = 1

    def __str__(self):
        name, kind = self.env_id.partition("-")[0], "CNN" if "MinAtar" in self.env_id else "MLP"
        breadth = f", m = {self.breadth}" * (self.breadth > 1)
        return f"{name}, {kind}, {self.roots} roots, n = {self.depth}{breadth}"


ROWS = {
    "J1": Row("CartPole-v1", 64, 4),
    "J2": Row("Acrobot-v1", 256, 4),
    "J3": Row("Breakout-MinAtar", 128, 3),
    "J4": Row("Asterix-MinAtar", 128, 2, 2),
    "J5": Row("Seaquest-MinAtar", 64, 2),
}
HEADING = "Row", "Work", "mqjax, ms", "plain", "A direct call", "Compiling, s", "plain's"


def cells(row, rounds):
    key, env = jax.random.key(0), gymnax.make(row.env_id)
    plain, starts = own_loop.make_targets(row.env_id, row.depth, row.breadth)
    actions = jax.random.randint(key, (row.roots,), 0, env[0].num_actions)
    arguments = key, own_loop.network(row.env_id, key), starts(key, row.roots), actions

    def direct(key, q, states, actions):
        tree = {"depth": row.depth, "breadth": row.breadth, "discount": own_loop.DISCOUNT}
        return mq.build_targets(key, env, q, states, actions, **tree)

    functions = {"plain": plain, "mqjax": eqx.filter_jit(direct), "direct": direct}
    calls = {name: partial(function, *arguments) for name, function in functions.items()}
    first = {name: timing.seconds(call) for name, call in calls.items()}
    for name in "plain", "direct":  # from these starts, the draws barely reach a target
        np.testing.assert_allclose(calls[name]().mean(), calls["mqjax"]().mean(), atol=0.02)
    times = timing.best_times(calls, rounds)
    ours, theirs = times["mqjax"], times["plain"]
    return (
        f"{1e3 * ours:.2f}",
        f"{1e3 * theirs:.2f} ({theirs / ours:.1f}×)",
        f"{1e3 * times['direct']:.2f}",
        f"{first['mqjax']:.1f}",
        f"{first['plain']:.1f}",
    )
