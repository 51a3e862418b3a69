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


CASES = {f"gaussian{bins}": gaussian_case(bins, 0.7) for bins in GRIDS} | {
    f"{'table' if table else 'tabular'}{states}": finite_case(states, table)
    for states in (4, 40)
    for table in (False, True)
}


@pytest.mark.parametrize(("batch", "lanes"), [(1, 1), (3, 2), (50, 1)])
@pytest.mark.parametrize("case", CASES)
def test_values_and_updates_agree_with_dense_features(case, batch, lanes):
    features, observe, dense = CASES[case]
    shape = (features.size,) if features.takes_action else (3, features.size)
    weights, amounts = RNG.normal(size=(*shape, lanes)), RNG.normal(size=(3, batch, lanes))
    observations = observe((batch, lanes))
    phi = np.array([[dense(one) for one in row] for row in observations])

    @jax.jit
    def both(weights, observations, amounts):
        code = features.encode(jax.vmap(jax.vmap(features.unpack))(observations))
        return features.values(weights, code), features.add(weights, code, amounts)

    values, updated = both(weights, observations, amounts)
    phi_axes, weight_axes = ("blak", "kl") if features.takes_action else ("blk", "akl")
    expected = np.einsum(f"{phi_axes},{weight_axes}->abl", phi, weights)
    np.testing.assert_allclose(values, expected, atol=3e-4)
    change = np.einsum(f"{phi_axes},abl->{weight_axes}", phi, amounts)
    np.testing.assert_allclose(updated, weights + change, atol=3e-4)


@pytest.mark.parametrize("case", ["gaussian(3, 1, 4)", "gaussian(20, 3, 7)", "table4", "tabular40"])
def test_one_observation(case):
    features, observe, dense = CASES[case]
    weights = RNG.normal(size=(features.size,) if features.takes_action else (3, features.size))
    observation = observe(())
    np.testing.assert_allclose(features(observation), dense(observation), atol=1e-5)
    q = mq.LinearQ(features, weights)
    np.testing.assert_allclose(q(observation), dense(observation) @ weights.T, atol=1e-4)
    gradient = jax.grad(lambda w: mq.LinearQ(features, w)(observation)[1])(jnp.asarray(weights))
    expected = (
        dense(observation)[1] if features.takes_action else np.outer([0, 1, 0], dense(observation))
    )
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


@pytest.mark.parametrize("distance", [1e2, 1e6, 1e30])
def test_far_outside_the_grid_is_the_nearest_corner(distance):
    features = mq.features.Gaussian([-1, -1], [1, 1], bins=3, width=0.3)
    np.testing.assert_allclose(features(jnp.array([-distance, distance])), np.eye(9)[2], atol=1e-6)
