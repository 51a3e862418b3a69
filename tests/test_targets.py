from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import REFERENCE, Gymnasium, bellman, gaussian_features, random_mdp

import mqjax as mq
from mqjax._xla import layout

KEY = jax.random.key(0)
ASYMMETRIC = REFERENCE["targets"]["asymmetric"]["problem"]


def finite(problem):
    return mq.envs.FiniteMDP(problem["transitions"], problem["rewards"], problem.get("terminal"))


def tabular(values):
    return mq.LinearQ(mq.features.Tabular(len(values)), jnp.asarray(values, float).T)


class KeysOnly(eqx.Module):
    """A finite problem as a user would write it, with none of the optional members."""

    transitions: jax.Array
    rewards: jax.Array
    num_actions: int = 3

    def reset(self, key):
        return {"at": 0}

    def step(self, key, state, action):
        after = jax.random.choice(key, 4, p=self.transitions[state["at"], action])
        return {"at": after}, self.rewards[state["at"], action], after == 3

    def observe(self, state):
        return state["at"]


def assert_moments(case, targets_of):
    """Mean and variance within five standard errors, for every pair."""
    mean, variance, draws = np.array(case["mean"]), np.array(case["variance"]), 40_000
    states, actions = np.indices(mean.shape).reshape(2, -1).repeat(draws, axis=1)
    targets = np.asarray(targets_of(states, actions), float).reshape(*mean.shape, draws)
    for sample, expected in [(targets, mean), ((targets - mean[..., None]) ** 2, variance)]:
        assert (abs(sample.mean(-1) - expected) < 5 * sample.std(-1) / draws**0.5 + 1e-5).all()


@pytest.mark.parametrize("index", range(9))
@pytest.mark.parametrize("name", ["bias", "asymmetric"])
@pytest.mark.slow_after(4)
def test_mean_and_variance_are_the_exact_ones(name, index):
    entry = REFERENCE["targets"][name]
    problem, case = entry.get("problem") or REFERENCE["problems"][name], entry["cases"][index]
    tree = {"depth": case["depth"], "breadth": case["breadth"], "discount": problem["discount"]}
    env, q = finite(problem), tabular(entry["q"])
    assert_moments(case, lambda *pairs: mq.build_targets(KEY, env, q, *pairs, **tree))


def test_a_users_environment_and_lambda_get_independent_keys():
    entry = REFERENCE["targets"]["asymmetric"]
    env = KeysOnly(jnp.array(ASYMMETRIC["transitions"]), jnp.array(ASYMMETRIC["rewards"]))
    values, case = jnp.array(entry["q"]), entry["cases"][7]
    tree = {"depth": case["depth"], "breadth": case["breadth"], "discount": 0.8}
    assert_moments(
        case, lambda s, a: mq.build_targets(KEY, env, lambda o: values[o], {"at": s}, a, **tree)
    )


def control_roots(name, rng):
    """Half anywhere, and half within a few steps of termination."""
    if name == "CartPole-v1":
        roots = rng.uniform(-1, 1, (60, 4)) * (2, 1.5, 0.15, 1.5)
        roots[30:45, :2] = rng.uniform((2.3, 0), (2.4, 2), (15, 2))
        roots[45:, 2:] = -rng.uniform((0.17, 0), (0.209, 1), (15, 2))
    else:
        roots = rng.uniform(-1, 1, (60, 4)) * (1.5, 3, 2, 4)
        roots[30:] = rng.uniform((1, -0.5, 1, -1), (2, 0.5, 5, 1), (30, 4))
    return roots.astype(np.float32)


@pytest.mark.parametrize("depth", [1, 2, 4])
@pytest.mark.parametrize(
    ("name", "bins"), [("CartPole-v1", 2), ("CartPole-v1", 4), ("Acrobot-v1", 4)]
)
@pytest.mark.slow_after(4)
def test_control_targets_match_a_recursion_over_gymnasium(name, bins, depth):
    env, source, rng = mq.envs.make(name), Gymnasium(name), np.random.default_rng(depth)
    weights = rng.normal(size=(env.num_actions, bins ** len(env.high)))
    phi = gaussian_features(env.low, env.high, bins, bins / 4)
    roots, actions = control_roots(name, rng), rng.integers(env.num_actions, size=60)
    pairs = list(zip(roots, actions, strict=True))
    expected = [source.target(lambda o: weights @ phi(o), *pair, depth, 0.9) for pair in pairs]
    assert 0 < sum(source.step(*pair)[3] for pair in pairs) < 30

    q = mq.LinearQ(mq.features.Gaussian(env.low, env.high, bins), weights)
    states = type(env.reset(KEY))(*roots.T)
    targets = mq.build_targets(KEY, env, q, states, actions, depth=depth, breadth=3, discount=0.9)
    np.testing.assert_allclose(targets, expected, atol=2e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_deterministic_target_is_the_multi_bellman_operator(seed):
    rng = np.random.default_rng(seed)
    transitions = np.eye(20)[rng.integers(20, size=(20, 3))]
    rewards, values, terminal = (
        rng.normal(size=(20, 3)),
        rng.normal(size=(20, 3)),
        np.arange(20) > 16,
    )
    env, pairs = (
        mq.envs.FiniteMDP(transitions, rewards, terminal),
        np.indices((17, 3)).reshape(2, -1),
    )
    targets = mq.build_targets(
        KEY, env, tabular(values), *pairs, depth=5, breadth=1000, discount=0.7
    )
    expected = bellman(transitions, rewards, terminal, 0.7, values, depth=5)
    np.testing.assert_allclose(targets, expected[:17].ravel(), atol=1e-5)


def test_under_fixed_draws_the_target_contracts_by_discount_to_the_depth():
    rng = np.random.default_rng(0)
    env, pairs = mq.envs.FiniteMDP(*random_mdp(rng, 6, 2)), rng.integers(2, size=(2, 200))
    for _ in range(20):
        q, p = rng.normal(size=(2, 6, 2))
        tq, tp = (
            mq.build_targets(KEY, env, tabular(v), *pairs, depth=3, breadth=2, discount=0.8)
            for v in (q, p)
        )
        assert 0 < abs(tq - tp).max() <= 0.8**3 * abs(q - p).max() + 1e-6


class Cliff(NamedTuple):
    """Counts upwards, ends at 2, and returns NaN from then on."""

    num_actions: int = 2
    time_limit: int = 1

    def reset(self, key):
        return jnp.zeros(())

    def step(self, key, state, action):
        return (
            jnp.where(state < 1, state + 1, jnp.nan),
            jnp.where(state < 2, 1.0, jnp.nan),
            state == 1,
        )

    def observe(self, state):
        return state


@pytest.mark.parametrize(("depth", "expected"), [(1, 1 + 0.5 * 7), (2, 1.5), (4, 1.5)])
def test_nothing_leaks_from_past_the_end_and_a_time_limit_is_no_end(depth, expected):
    q = lambda observation: jnp.array([3.0, 7.0]) * observation  # noqa: E731
    assert (
        mq.build_target(KEY, Cliff(), q, 0.0, 0, depth=depth, breadth=2, discount=0.5) == expected
    )


def test_nan_in_a_live_leaf_is_not_dropped():
    env, q = finite(REFERENCE["problems"]["bias"]), tabular([[0, np.nan], [np.nan, 0]])
    target = jax.jit(lambda: mq.build_target(KEY, env, q, 0, 0, depth=14, discount=0.9))
    assert jnp.isnan(target())


def test_draws_depend_on_the_root_alone(monkeypatch):
    env, q = finite(ASYMMETRIC), tabular(REFERENCE["targets"]["asymmetric"]["q"])
    states, actions = np.random.default_rng(0).integers(3, size=(2, 101))
    tree = {"depth": 3, "breadth": 2, "discount": 0.8}
    direct = mq.build_targets(KEY, env, q, states, actions, **tree)

    def one(index, state, action):
        return mq.build_target(jax.random.fold_in(KEY, index), env, q, state, action, **tree)

    rows = jnp.arange(101), jnp.array(states), jnp.array(actions)
    monkeypatch.setattr(
        layout,
        "for_roots",
        lambda roots, *_: (3, layout.Layout(7, 30)) if roots > 1 else (1, layout.Layout(1, 1)),
    )
    for other in (
        mq.build_targets(KEY, env, q, states, actions, **tree),
        jax.jit(jax.vmap(one))(*rows),
        jax.lax.map(lambda row: one(*row), rows),
    ):
        np.testing.assert_allclose(other, direct, atol=1e-6)
    assert one(40, states[40], actions[40]) == pytest.approx(float(direct[40]), abs=1e-6)


def test_no_gradient_flows():
    env = mq.envs.make("CartPole-v1")
    features, state = mq.features.Gaussian(env.low, env.high, 2), env.reset(KEY)

    def loss(weights, discount):
        q = mq.LinearQ(features, weights)
        return mq.build_target(KEY, env, q, state, 1, depth=3, discount=discount) + weights.sum()

    by_weights, by_discount = jax.grad(loss, (0, 1))(jnp.ones((2, 16)), 0.9)
    assert (by_weights == 1).all() and by_discount == 0


def test_tables_and_discounts_can_be_traced():
    rewards, values = np.array(ASYMMETRIC["rewards"]), REFERENCE["targets"]["asymmetric"]["q"]

    def target(transitions, discount):
        env = mq.envs.FiniteMDP(transitions, rewards, ASYMMETRIC["terminal"])
        return mq.build_target(
            KEY, env, tabular(values), 0, 1, depth=3, breadth=2, discount=discount
        )

    tables = np.array([ASYMMETRIC["transitions"], np.full((4, 3, 4), 0.25)])
    expected = [target(tables[0], 0.5), target(tables[1], 0.9)]
    np.testing.assert_allclose(jax.vmap(target)(tables, jnp.array([0.5, 0.9])), expected, rtol=1e-6)


WRAPPERS = {
    "lambda": lambda function: function,
    "inner jit": lambda function: lambda observation: jax.jit(lambda o: function(o))(observation),
    "Partial": jax.tree_util.Partial,
    "module": eqx.nn.Lambda,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("make", [lambda x: jnp.full(2, x), float], ids=["array", "number"])
def test_q_sees_the_present_value_of_what_it_closes_over(make, wrapper):
    env, level = finite(REFERENCE["problems"]["bias"]), None
    q = WRAPPERS[wrapper](lambda observation: level * jnp.ones(2))
    for value in (1.0, 2.0, 2.000001):
        level = make(value)
        assert mq.build_target(KEY, env, q, 0, 0, discount=0.5) == np.float32(value) / 2


def test_q_sees_a_numpy_array_that_changes_in_place():
    env, table = finite(REFERENCE["problems"]["bias"]), np.zeros((2, 2))
    q = lambda at: jnp.asarray(table)[at]  # noqa: E731
    for value in 1, 2, 3:
        table += 1
        assert mq.build_target(KEY, env, q, 0, 0, discount=1) == value


def test_a_new_lambda_with_new_weights_needs_no_compiling(compilations):
    env, tables = finite(ASYMMETRIC), [jax.device_put(np.full((4, 3), x, "f4")) for x in range(3)]
    for table in tables:
        mq.build_target(KEY, env, lambda at, table=table: table[at], 0, 0, discount=0.5)
    assert len(compilations) == 1


class Plain:
    """No pytree, with a large table that is not an argument, and an empty field in its state."""

    num_actions, pay = 2, None

    def reset(self, key):
        return {"at": jnp.int32(0), "nothing": jnp.zeros(0)}

    def step(self, key, state, action):
        at = state["at"] + 200
        return state | {"at": at}, jnp.asarray(self.pay)[at], False

    def observe(self, state):
        return state["at"]


def test_a_plain_object_may_change_and_narrow_states_do_not_wrap():
    env, state = Plain(), {"at": np.uint8(1), "nothing": np.zeros(0)}
    env.pay = np.arange(5000.0)
    for factor in 1, 2:
        env.pay = factor * env.pay
        target = mq.build_target(KEY, env, lambda at: jnp.zeros(2), state, 0, depth=2, discount=1)
        assert target == factor * (201 + 401)


def test_a_network_with_matrix_products_is_a_q_function():
    env, network = mq.envs.make("CartPole-v1"), eqx.nn.MLP(4, 2, 16, 1, key=KEY)
    state, source = env.reset(KEY), Gymnasium("CartPole-v1")
    expected = source.target(lambda o: np.asarray(network(o)), np.array(state), 1, 3, 0.9)
    target = mq.build_target(KEY, env, network, state, 1, depth=3, discount=0.9)
    assert target == pytest.approx(expected, abs=1e-5)


def test_raw_keys_other_generators_float64_and_an_empty_batch():
    env, q = finite(ASYMMETRIC), tabular(np.zeros((4, 3)))
    pairs, tree = ([0] * 50, [1] * 50), {"depth": 2, "discount": 0.8}
    typed = mq.build_targets(KEY, env, q, *pairs, **tree)
    assert (mq.build_targets(jax.random.PRNGKey(0), env, q, *pairs, **tree) == typed).all()
    assert mq.build_targets(jax.random.key(0, impl="rbg"), env, q, *pairs, **tree).std() > 0
    assert mq.build_targets(KEY, env, q, *np.zeros((2, 0), int), **tree).shape == (0,)
    with jax.enable_x64(True):
        double = mq.build_targets(KEY, env, tabular(np.zeros((4, 3))), *pairs, **tree)
    assert double.dtype == np.float64
    np.testing.assert_allclose(double, typed, atol=1e-6)
