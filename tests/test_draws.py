import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mqjax._xla.categorical import Categorical
from mqjax._xla.draws import Stream


def test_fork_is_jax_fold_in():
    keys = jax.random.split(jax.random.key(7), 5)
    addresses = jnp.array([0, 1, 77, 2**31, 2**32 - 1], jnp.uint32)
    forked = Stream.from_keys(keys).fork(addresses).keys()
    assert (forked == jax.vmap(jax.random.fold_in)(keys, addresses)).all()


def test_seeds_name_the_keys_of_jax():
    seeds = np.array([0, 3, 2**32 - 1], np.uint32)
    assert (Stream.from_seeds(seeds).keys() == jax.vmap(jax.random.key)(seeds)).all()


@pytest.mark.parametrize("outcomes", [1, 2, 3, 7, 40])
def test_categorical_gives_each_outcome_its_share_of_the_bits(outcomes):
    rng = np.random.default_rng(outcomes)
    table = rng.random((3, outcomes)) * (rng.random((3, outcomes)) < 0.6)
    table[np.arange(3), rng.integers(outcomes, size=3)] += 0.1
    table /= table.sum(1, keepdims=True)
    evenly = jnp.asarray(np.linspace(0, 2**32 - 1, 20_001).astype(np.uint32))
    for row in range(3):
        eager = Categorical(table).draw(evenly, row)
        traced = jax.jit(lambda table, row: Categorical(table).draw(evenly, row))(table, row)
        for drawn in (eager, traced):
            shares = np.bincount(drawn, minlength=outcomes) / len(evenly)
            np.testing.assert_allclose(shares, table[row], atol=2e-4)
            assert not shares[table[row] == 0].any()
