import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import gaussian_features

import mqjax as mq

RNG = np.random.default_rng(0)
GRIDS = [(5,), (300,), (2, 2, 2, 2), (3, 1, 4), (6, 6, 6, 6), (4,) * 6, (20, 3, 7)]


def gaussian_case(bins, width):
    high = np.linspace(1, 3, len(bins))
    dense = gaussian_features(-high / 2, high, np.array(bins), width)
    features = mq.features.Gaussian(-high / 2, high, bins, width)
    return features, lambda shape: RNG.uniform(-1.5, 1.5, (*shape, len(bins))) * high, dense


def finite_case(states, table):
    array = RNG.normal(size=(states, 3, 5))
    features = mq.features.Table(array) if table else mq.features.Tabular(states)
    rows = array if table else np.eye(states)
    return features, lambda shape: RNG.integers(states, size=shape), lambda state: rows[state]


def box_case(kind, dense, dimensions, *arguments):
    """`dense` takes each coordinate as a share of its range."""
    high = np.linspace(1, 3, dimensions)
    return (
        kind(-high / 2, high, *arguments),
        lambda shape: RNG.uniform(-0.7, 1.2, (*shape, dimensions)) * high,
        lambda x: dense(np.clip((x + high / 2) / (1.5 * high), 0, 1), *arguments),
    )


def tiles(x, bins, tilings):
    grids = np.zeros((tilings, *[bins + 1] * len(x)))
    displacement = np.array({8: [1, 3], 5: [1, 3, 7]}[tilings])
    for t in range(tilings):
        shifts = displacement * t % tilings / tilings
        edges = [(np.arange(1, bins + 1) - shift) / bins for shift in shifts]
        grids[t, *(np.searchsorted(e, one, "right") for e, one in zip(edges, x, strict=True))] = 1
    return grids.ravel() / np.sqrt(tilings)


def cosines(x, order):
    waves = np.array(list(itertools.product(range(order + 1), repeat=len(x))))
    return np.cos(np.pi * waves @ x) / np.sqrt(len(waves))


def monomials(x, order):
    powers = np.array(list(itertools.product(range(order + 1), repeat=len(x))))
    return ((2 * x - 1) ** powers).prod(1) / np.sqrt(len(powers))


def function_case(size, of_action):
    mix, acrobot = RNG.normal(size=(3, size, 6)), mq.envs.make("Acrobot-v1")

    def function(observation, action=0):
        return jnp.tanh(jnp.matmul(jnp.asarray(mix)[action], observation, precision="highest"))

    return (
        mq.features.Function(function, acrobot, of_action=of_action),
        lambda shape: RNG.normal(size=(*shape, 6)),
        lambda x: np.tanh((mix if of_action else mix[0]) @ x),
    )


class Digits(mq.features.Sparse):
    size = 10

    def active(self, observation):
        return jnp.array([observation % 10, observation // 10]), jnp.array([1.0, -0.5])


CASES = {f"gaussian{bins}": gaussian_case(bins, 0.7) for bins in GRIDS} | {
    f"{'table' if table else 'tabular'}{states}": finite_case(states, table)
    for states in (4, 40)
    for table in (False, True)
}
CASES |= {
    "tile2": box_case(mq.features.Tile, tiles, 2, 8, 8),
    "tile3": box_case(mq.features.Tile, tiles, 3, 2, 5),
    "fourier16": box_case(mq.features.Fourier, cosines, 2, 3),
    "fourier625": box_case(mq.features.Fourier, cosines, 4, 4),
    "polynomial6": box_case(mq.features.Polynomial, monomials, 1, 5),
    "polynomial625": box_case(mq.features.Polynomial, monomials, 4, 4),
    "function5": function_case(5, False),
    "function70": function_case(70, False),
    "of-action5": function_case(5, True),
    "of-action70": function_case(70, True),
    "sparse": (
        Digits(),
        lambda shape: RNG.integers(100, size=shape),
        lambda n: np.eye(10)[n % 10] - 0.5 * np.eye(10)[n // 10],
    ),
}


@pytest.mark.parametrize(("batch", "lanes"), [(1, 1), (3, 2), (50, 1)])
@pytest.mark.parametrize("case", CASES)
def test_values_and_updates_agree_with_dense_features(case, batch, lanes):
    features, observe, dense = CASES[case]
    shape = features.weight_shape(3)
    weights, amounts = RNG.normal(size=(*shape, lanes)), RNG.normal(size=(3, batch, lanes))
    observations = observe((batch, lanes))
    phi = np.array([[dense(one) for one in row] for row in observations])

    @jax.jit
    def both(weights, observations, amounts):
        batched = features.batched()
        code = batched.encode(jax.vmap(jax.vmap(batched.unpack))(observations))
        return batched.values(weights, code), batched.add(weights, code, amounts)

    values, updated = both(weights, observations, amounts)
    phi_axes, weight_axes = ("blak", "kl") if features.num_actions else ("blk", "akl")
    expected = np.einsum(f"{phi_axes},{weight_axes}->abl", phi, weights)
    np.testing.assert_allclose(values, expected, atol=3e-4)
    change = np.einsum(f"{phi_axes},abl->{weight_axes}", phi, amounts)
    np.testing.assert_allclose(updated, weights + change, atol=3e-4)


@pytest.mark.parametrize(
    "case", ["gaussian(3, 1, 4)", "gaussian(20, 3, 7)", "table4", "tabular40", *list(CASES)[-11::2]]
)
def test_one_observation(case):
    features, observe, dense = CASES[case]
    weights = RNG.normal(size=features.weight_shape(3))
    observation = observe(())
    np.testing.assert_allclose(features(observation), dense(observation), atol=1e-5)
    q = mq.LinearQ(features, weights)
    np.testing.assert_allclose(q(observation), dense(observation) @ weights.T, atol=1e-4)
    gradient = jax.grad(lambda w: mq.LinearQ(features, w)(observation)[1])(jnp.asarray(weights))
    expected = (
        dense(observation)[1] if features.num_actions else np.outer([0, 1, 0], dense(observation))
    )
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


@pytest.mark.parametrize("distance", [1e2, 1e6, 1e30])
def test_far_outside_the_grid_is_the_nearest_corner(distance):
    features = mq.features.Gaussian([-1, -1], [1, 1], bins=3, width=0.3)
    np.testing.assert_allclose(features(jnp.array([-distance, distance])), np.eye(9)[2], atol=1e-6)


def test_gaussians_that_sum_to_one():
    phi = gaussian_features([0, 0], [1, 2], 3, 0.35)(np.array([0.2, 1.1]))
    features = mq.features.Gaussian([0, 0], [1, 2], 3, 0.35, norm="sum")
    np.testing.assert_allclose(features([0.2, 1.1]), phi / phi.sum(), atol=1e-6)


@pytest.mark.parametrize("tilings", [1, 3, 5, 6, 8, 10, 15])
def test_tiles_cut_every_axis_into_bins_times_tilings_cells(tilings):
    features, cells = mq.features.Tile([0] * 3, [1] * 3, 2, tilings), 2 * tilings
    middles = (np.arange(cells)[:, None] + 0.5) / cells
    lines = np.where(np.eye(3)[:, None], middles, 0.01)
    for line in jax.jit(jax.vmap(jax.vmap(features.active)))(lines)[0]:
        assert len(np.unique(np.asarray(line), axis=0)) == cells


def test_tiles_are_displaced_by_the_first_odd_numbers_that_are_coprime():
    def displacement(*arguments):
        return mq.features.Tile([0] * 4, [1] * 4, 2, *arguments).displacement

    assert displacement(8) == displacement(11) == displacement(1) == (1, 3, 5, 7)
    assert displacement(6) == (1, 5, 7, 11) and displacement(10) == (1, 3, 7, 9)
    assert displacement(6, np.arange(1, 5)) == (1, 2, 3, 4)
    for wrong in 3, (1, 3), (1, 3, 5, 0), (1, 3, 5, 7.5):
        with pytest.raises(ValueError, match="displacement"):
            displacement(8, wrong)


def test_a_sparse_index_out_of_range_is_not_clamped():
    assert np.isnan(mq.LinearQ.zeros(Digits(), 2)(100)).all()
