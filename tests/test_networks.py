import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import Gymnasium

import mqjax as mq
from mqjax import reports

KEY = jax.random.key(0)
ENV = mq.envs.make("CartPole-v1")


def network(key):
    return eqx.nn.MLP(4, 2, 8, 2, jnp.tanh, key=key)


@pytest.mark.parametrize("depth", [1, 3])
def test_updates_match_a_hand_written_dqn(depth):
    root, source, online = np.array([0.3, -0.5, 0.1, 0.4]), Gymnasium("CartPole-v1"), network(KEY)
    experiment = mq.Experiment(
        env=ENV,
        q=mq.NetworkQ(online),
        source=mq.sources.Buffer(mq.envs.CartPoleState(*root[:, None]), [1]),
        rule=mq.rules.TargetNetwork(0.01, optimizer=optax.adam, target_period=4),
        lookahead=mq.Lookahead(depth),
        discount=0.9,
        steps=14,
        batch_size=3,
    )
    adam = optax.adam(0.01)
    moments = adam.init(eqx.filter(online, eqx.is_array))
    gradient = eqx.filter_jit(eqx.filter_grad(lambda net, y: (y - net(root)[1]) ** 2 / 2))
    for step in range(14):
        if step % 4 == 0:
            frozen = online
        target = jnp.asarray(source.target(frozen, root, 1, depth, 0.9))
        change, moments = adam.update(gradient(online, target), moments)
        online = eqx.apply_updates(online, change)
    q = mq.train(KEY, experiment).q
    chex.assert_trees_all_close(q.parameters, eqx.filter(online, eqx.is_array), atol=2e-5)
    np.testing.assert_allclose(q(root), online(root), atol=1e-4)


def test_runs_side_by_side_keep_their_networks_apart():
    q, keys, rng = mq.NetworkQ(network(KEY)), jax.random.split(KEY, 3), np.random.default_rng(0)
    each = [eqx.filter(network(key), eqx.is_array) for key in keys]
    seen, amounts = rng.normal(size=(5, 3, 4)), rng.normal(size=(2, 5, 3))

    @jax.jit
    def in_lanes(weights):
        code = jax.vmap(jax.vmap(q.batched.unpack))(seen)
        return q.batched.values(weights, code), q.gradient(weights, code, amounts)

    together = in_lanes(jax.tree.map(lambda *x: jnp.stack(x, -1), *each))
    for lane, key in enumerate(keys):
        values, backward = eqx.filter_vjp(lambda f, x=seen[:, lane]: jax.vmap(f)(x).T, network(key))
        alone = values, *backward(jnp.asarray(amounts[..., lane]))
        ours = jax.tree.map(lambda x, lane=lane: x[..., lane], together)
        chex.assert_trees_all_close(ours, alone, atol=1e-5)


def test_each_seed_draws_its_own_network_and_a_trained_q_keeps_its_weights():
    parts = {"env": ENV, "source": mq.sources.Replay(10, 1.0), "discount": 0.9, "steps": 1}
    parts |= {"rule": mq.QLearning(0.0), "block": 1}
    keys = jax.random.split(KEY, 3)
    runs = mq.train(keys, mq.Experiment(q=mq.NetworkQ.random(network), **parts))
    assert len(np.unique(runs.q.weights[:, 0])) == 3
    second = jax.tree.map(lambda x: x[1], runs.q)
    again = mq.train(keys, mq.Experiment(q=second, **parts))
    np.testing.assert_array_equal(again.q.weights, np.tile(second.weights, (3, 1)))


@pytest.mark.slow
def test_the_defaults_are_dqn_and_most_seeds_end_above_450_on_cartpole():
    results = mq.sweep({"problem": "cartpole", "features": "network", "seeds": 10})
    first = results.iloc[0]
    assert first[["rule", "optimizer", "batch_size"]].tolist() == ["target-network", "adam", 64]
    assert "clip" not in results
    assert (reports.per_seed(results, "episode_return")["final"] >= 450).sum() > 5
