"""A saved q comes back whole, and only into a q that is built as it was."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mqjax as mq
from mqjax.features import Fourier, Function, Gaussian, Polynomial, Table, Tabular, Tile
from mqjax.q.mlp import MLP

KEY = jax.random.key(0)
CARTPOLE = mq.envs.make("CartPole-v1")
BOX, SEEN = (CARTPOLE.low, CARTPOLE.high), jnp.array([0.1, -0.2, 0.05, 0.3])


class Halved(Fourier):
    def factors(self, coordinates, of_sines=False):
        return [factor / 2 for factor in super().factors(coordinates, of_sines)]


class Negated(mq.LinearQ):
    def __call__(self, observation):
        return -super().__call__(observation)


class Projected(mq.features.Dense):
    weights: np.ndarray
    key: jax.Array
    gain: float
    size = 3

    def __call__(self, observation):
        return self.gain * (self.weights @ observation).real + jax.random.uniform(self.key, (3,))


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, observation):
        return self.scale * observation


def linear(features):
    return mq.LinearQ.zeros(features, 2)


def function(phi):
    return linear(Function(phi, CARTPOLE))


def projected(entry=1 + 1j, seed=0, gain=2.0):
    return linear(Projected(np.full((3, 4), entry), jax.random.key(seed), gain))


def layers(*widths, last=jnp.tanh):
    first, second = widths
    linears = (eqx.nn.Linear(*x, key=KEY) for x in [(4, first), (first, second), (second, 2)])
    return mq.NetworkQ(eqx.nn.Sequential([*linears, eqx.nn.Lambda(last)]))


def filled(q):
    return q.with_weights(np.random.default_rng(0).normal(size=q.weights.shape).astype("f"))


def stacked(*qs):
    return jax.tree.map(lambda *x: np.stack(x), *qs)


# How to build the q that is saved, a q with as many weights, and what tells them apart.
UNLIKE = {
    "widths": (
        lambda: mq.NetworkQ(MLP(KEY, [4, 4, 11, 2])),
        lambda: mq.NetworkQ(MLP(KEY, [4, 5, 9, 2])),
        r"shapes is \[\[4, 5\].*but was \[\[4, 4\]",
    ),
    "own widths": (lambda: layers(4, 11), lambda: layers(5, 9), "out_features is 5, but was 4"),
    "activation": (lambda: layers(2, 2), lambda: layers(2, 2, last=jnp.sin), "sin, but was tanh"),
    "box": (
        lambda: mq.NetworkQ.mlp(CARTPOLE, 3, 1, *BOX),
        lambda: mq.NetworkQ.mlp(CARTPOLE, 3, 1),
        "box is None",
    ),
    "kind": (lambda: linear(Fourier(*BOX, 1)), lambda: linear(Polynomial(*BOX, 1)), "was Fourier"),
    "subclass": (lambda: linear(Halved(*BOX, 1)), lambda: linear(Fourier(*BOX, 1)), "was Halved"),
    "class of q": (
        lambda: Negated.zeros(Fourier(*BOX, 1), 2),
        lambda: linear(Fourier(*BOX, 1)),
        "was Negated",
    ),
    "ranges": (
        lambda: linear(Fourier(*BOX, 1)),
        lambda: linear(Fourier([-1] * 4, BOX[1], 1)),
        "low is",
    ),
    "width": (
        lambda: linear(Gaussian(*BOX, 2, 0.3)),
        lambda: linear(Gaussian(*BOX, 2, 0.4)),
        "width is 0.4",
    ),
    "displacement": (
        lambda: linear(Tile(*BOX, 1, 3, (1, 3, 5, 7))),
        lambda: linear(Tile(*BOX, 1, 3)),
        "displacement is",
    ),
    "function": (lambda: function(jnp.tanh), lambda: function(jnp.sin), "sin, but was tanh"),
    "partial": (
        lambda: function(partial(jnp.clip, max=0.2)),
        lambda: function(partial(jnp.clip, max=0.1)),
        "is 0.1, but was 0.2",
    ),
    "attribute": (lambda: function(Scaled(2)), lambda: function(Scaled(3)), "scale is 3"),
    "field": (projected, partial(projected, gain=3.0), "gain is 3"),
    "array": (projected, partial(projected, entry=2 + 1j), "features.weights holds other"),
    "key": (projected, partial(projected, seed=1), "key holds other"),
}


@pytest.mark.parametrize("case", UNLIKE)
def test_like_must_be_built_the_same_way(case, tmp_path):
    same, other, message = UNLIKE[case]
    mq.save_q(path := tmp_path / "q", q := filled(same()))
    assert eqx.tree_equal(mq.load_q(path, same()).weights, q.weights)
    np.testing.assert_allclose(mq.load_q(path, same())(SEEN), q(SEEN), rtol=1e-6)
    assert other().weights.shape == q.weights.shape
    with pytest.raises(ValueError, match=f"like is not built as the q in {path}.*{message}"):
        mq.load_q(path, other())


@pytest.mark.parametrize("case", ["subclass", "class of q"])
def test_a_subclass_is_not_loaded_as_its_base(case, tmp_path):
    mq.save_q(tmp_path / "q", UNLIKE[case][0]())
    with pytest.raises(ValueError, match="pass it as like="):
        mq.load_q(tmp_path / "q")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("features", [Gaussian(*BOX, 2, 0.3), Table(np.ones((4, 2, 3)) / 3)])
def test_every_array_keeps_its_dtype(features, dtype, tmp_path):
    held = dtype if dtype is not jnp.bfloat16 else np.float32
    q = jax.tree.map(lambda x: x.astype(held), linear(features))
    q = q.with_weights(filled(q).weights.astype(dtype))
    mq.save_q(tmp_path / "q", q)
    for like in None, linear(features):
        assert eqx.tree_equal(mq.load_q(tmp_path / "q", like), q)


def test_a_batch_keeps_each_runs_own_map(tmp_path):
    row = stacked(*(filled(linear(Gaussian(*BOX, 2, width))) for width in (0.3, 0.5, 0.7)))
    mq.save_q(tmp_path / "q", q := stacked(row, row))
    for like in None, row, linear(Gaussian(*BOX, 2, 0.3)):
        assert eqx.tree_equal(mq.load_q(tmp_path / "q", like), q)


def test_a_table_that_all_runs_share_is_stored_once_and_checked(tmp_path):
    table = np.arange(6000.0).reshape(1000, 2, 3)
    mq.save_q(tmp_path / "q", q := stacked(*[filled(linear(Table(table)))] * 20))
    assert (tmp_path / "q").stat().st_size < 2 * table.nbytes
    assert eqx.tree_equal(mq.load_q(tmp_path / "q"), q)
    with pytest.raises(ValueError, match="table holds other values"):
        mq.load_q(tmp_path / "q", linear(Table(table[::-1])))
    with pytest.raises(ValueError, match="weights has shape"):
        mq.load_q(tmp_path / "q", linear(Tabular(3)))


def test_a_batch_of_ones_own_map_with_a_plain_field(tmp_path):
    like = linear(Projected(np.ones((3, 4)), jax.random.PRNGKey(0), 2.0))
    q = jax.tree.map(lambda x: np.stack([x, x]) if eqx.is_array(x) else x, filled(like))
    mq.save_q(tmp_path / "q", q)
    assert eqx.tree_equal(mq.load_q(tmp_path / "q", like), q)
