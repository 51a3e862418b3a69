"""gymnax as it comes: `(env, params)`, its own states, and parameters that are traced."""

import chex
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mqjax as mq

KEY = jax.random.key(0)
CAR, PARAMS = gymnax.make("MountainCar-v0")


def q(seen):
    return jnp.stack([seen[0], 20 * seen[1], -seen[0]])


def recursion(env, params, q, state, action, depth):
    seen, state, reward, *_ = env.step_env(KEY, state, action, params)
    below = lambda action: recursion(env, params, q, state, action, depth - 1)  # noqa: E731
    values = q(seen) if depth == 1 else jax.vmap(below)(jnp.arange(env.num_actions))
    return reward + 0.9 * jnp.where(env.is_terminated(state, params), 0, values.max())


def test_parameters_may_be_traced_and_batched():
    _, state = CAR.reset(KEY, PARAMS)

    def both(params):
        ours = mq.build_target(KEY, (CAR, params), q, state, 2, depth=3, discount=0.9)
        return ours, recursion(CAR, params, q, state, 2, 3)

    each = [PARAMS.replace(force=force) for force in (0.001, 0.02)]
    compiled = jax.jit(chex.assert_max_traces(both, n=1))
    (first, expected), (second, also) = map(compiled, each)
    chex.assert_trees_all_close((first, second), (expected, also), rtol=1e-5)
    assert abs(first - second) > 0.1
    stacked = jax.tree.map(lambda *x: jnp.array(x), *each)
    mapped = jax.vmap(lambda p: mq.build_target(KEY, (CAR, p), q, state, 2, depth=3, discount=0.9))
    np.testing.assert_allclose(mapped(stacked), [first, second], rtol=1e-5)
    direct = mq.build_target(KEY, (CAR, each[1]), q, state, 2, depth=3, discount=0.9)
    np.testing.assert_allclose(direct, second, rtol=1e-5)


def test_a_traced_time_limit_still_ends_episodes():
    def returns(params):
        pair, features = (CAR, params), mq.features.Gaussian([-1.2, -0.07], [0.6, 0.07], 2)
        parts = {"source": mq.sources.Replay(20, 1.0), "rule": mq.QLearning(0.1), "discount": 0.9}
        q = mq.LinearQ.zeros(features, 3)
        run = mq.train(KEY, mq.Experiment(env=pair, q=q, steps=20, log_points=1, **parts))
        return run.metrics["episode_return"][0], mq.evaluate(KEY, pair, q, episodes=1)[0]

    assert jax.jit(returns)(PARAMS.replace(max_steps_in_episode=7)) == (-7, -7)


def test_noise_that_is_traced_is_not_taken_to_be_zero():
    env, params = gymnax.make("Acrobot-v1")
    verdicts = [mq.envs.Gymnax(env, params).deterministic]
    jax.eval_shape(lambda p: verdicts.append(mq.envs.Gymnax(env, p).deterministic), params)
    assert verdicts == [True, False]


def test_its_own_states_serve_where_ours_carry_an_observation():
    env, params = gymnax.make("MemoryChain-bsuite")
    _, state = env.reset(KEY, params)
    values = lambda seen: seen[:2] + seen[2]  # noqa: E731
    ours = mq.build_target(KEY, (env, params), values, state, 1, depth=2, discount=0.9)
    np.testing.assert_allclose(ours, recursion(env, params, values, state, 1, 2), rtol=1e-5)
    with pytest.raises(ValueError, match="does not follow from its state"):
        mq.act(KEY, (env, params), values, state)


def test_every_function_takes_the_pair():
    pair = CAR, PARAMS
    mq.check_env(pair)
    assert mq.NetworkQ.mlp(pair, 4, 1)(jnp.zeros(2)).shape == (3,)
    assert mq.features.Function(jnp.sin, pair).size == 2
    assert mq.models.Network(pair).num_actions == 3
    assert len(mq.sources.Buffer.from_random_play(KEY, pair, 5).actions) == 5
    assert mq.rollout(KEY, pair, q, time_limit=4).length == 4


def test_a_bare_environment_is_told_what_to_pass():
    with pytest.raises(ValueError, match=r"Pass the pair \(env, params\)"):
        mq.evaluate(KEY, CAR, q)


def pushed(force=0.001):
    return CAR, PARAMS.replace(force=force)


@pytest.mark.parametrize("problem", ["MountainCar-v0", pushed])
def test_an_axis_of_numbers_compiles_once(problem, compilations):
    settings = {"problem": problem, "steps": 300, "seeds": 1, "log_points": 1, "tilings": 2}
    axis = {"env_params": [{"force": force} for force in (0.001, 0.01, 0.03)]}
    assert mq.plan(settings | axis).compilations == 1
    mq.sweep(settings | {"env_params": {"force": 0.002}})
    compilations.clear()
    assert mq.sweep(settings | axis)["weight_norm"].nunique() == 3 and not compilations
