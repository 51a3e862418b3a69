"""A rule is written for one run, and sees a network's weights in their own structure."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mqjax as mq

KEY = jax.random.key(0)


class Normalised(mq.rules.Rule):
    """Its reductions have no axis, so they would mix runs if it saw more than one."""

    def propose(self, weights, second, batch, step):
        errors = batch.target(weights) - batch.value(weights)
        chex.assert_shape(errors, (3,))
        return mq.rules.Proposal(errors / jnp.linalg.norm(errors), None, -weights.mean() * weights)


class Branching(mq.rules.Rule):
    """Its branch differs from run to run, and asks the batch about other weights."""

    def propose(self, weights, second, batch, step):
        targets = jax.lax.cond(
            weights.sum() > 0, batch.target, lambda w: batch.target(2 * w, 1.0), weights
        )
        return mq.rules.Proposal(targets - batch.value(weights))


@pytest.mark.parametrize("rule", [Normalised, Branching])
def test_a_run_among_others_is_the_same_run_alone(rule):
    settings = {"problem": "bias", "rule": rule, "depth": 2, "batch_size": 3, "steps": 30}
    experiment, keys = mq.experiment(settings), jax.random.split(KEY, 4)
    together = mq.train(keys, experiment).q.weights
    alone = np.stack([mq.train(key, experiment).q.weights for key in keys])
    assert np.ptp(alone, axis=0).min() > 0
    chex.assert_trees_all_close(together, alone, atol=1e-5)


def test_an_optimiser_can_freeze_a_layer_by_name():
    network = eqx.nn.MLP(4, 2, 8, 1, key=KEY)

    def labels(parameters):
        name = lambda path, _: "frozen" if ".layers[0]" in jax.tree_util.keystr(path) else "trained"  # noqa: E731
        return jax.tree.map_with_path(name, parameters)

    def optimizer(rate):
        def update(gradient, state, parameters):
            kept = jax.tree.map(lambda g, to: g * (to == "trained"), gradient, labels(parameters))
            return optax.sgd(rate).update(kept, state)

        return optax.GradientTransformation(optax.sgd(rate).init, update)

    experiment = mq.Experiment(
        env=mq.envs.CartPole(),
        q=mq.NetworkQ(network),
        source=mq.sources.Replay(40, 1.0),
        rule=mq.QLearning(0.1, optimizer=optimizer),
        discount=0.9,
        steps=40,
    )
    first, last = mq.train(KEY, experiment).q.network.layers
    chex.assert_trees_all_equal(first, network.layers[0])
    assert abs(last.bias - network.layers[1].bias).min() > 0.01


def test_optax_can_decay_the_matrices_and_not_the_biases():
    def optimizer(rate):
        decay = optax.add_decayed_weights(-rate, lambda p: jax.tree.map(lambda x: x.ndim > 1, p))
        return optax.chain(optax.set_to_zero(), decay)

    def apply(parameters, seen):
        return seen @ parameters["matrix"] + parameters["bias"]

    network = jax.tree_util.Partial(apply, {"matrix": jnp.ones((4, 2)), "bias": jnp.ones(2)})
    parts = {"env": mq.envs.CartPole(), "source": mq.sources.Replay(4, 1.0), "discount": 0.9}
    rule = mq.QLearning(0.5, optimizer=optimizer)
    q = mq.train(KEY, mq.Experiment(q=mq.NetworkQ(network), rule=rule, steps=2, **parts)).q
    expected = {"matrix": jnp.full((4, 2), 0.25), "bias": jnp.ones(2)}
    chex.assert_trees_all_close(q.network.args[0], expected)
