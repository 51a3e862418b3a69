"""Training from many actors' rollouts, acting by the tree, and learning from every action."""

import chex
import equinox as eqx
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from processes import assert_same_results

import mqjax as mq
from mqjax._xla.draws import Stream
from mqjax.features import Tabular
from mqjax.sources import Replay, Rollouts
from mqjax.sweeps import run as sweep_run
from mqjax.sweeps.store import Store
from mqjax.training.runner import Training

KEY, DISCOUNT = jax.random.key(0), 0.9
RNG = np.random.default_rng(0)
MOVES, REWARDS, Q = RNG.integers(7, size=(7, 3)), RNG.normal(size=(7, 3)), RNG.normal(size=(7, 3))
LEGAL = (RNG.random((7, 3)) < 0.7) | (np.arange(3) == 1)
MOVES[:6, 1] = 1, 2, 3, 4, 5, 6
ENDS = np.arange(7) == 6
ENV = mq.envs.FiniteMDP(np.eye(7)[MOVES], REWARDS, ENDS, np.eye(7)[0], time_limit=3, legal=LEGAL)


def searched(q, depth):
    for _ in range(depth):
        q = REWARDS + DISCOUNT * np.where(ENDS, 0, np.where(LEGAL, q, -np.inf).max(1))[MOVES]
    return np.where(LEGAL, q, -np.inf)


def by_hand(rollouts, horizon, depth, act_depth, learn_from, trace=0.0, n_step=1):
    """Greedy play of one actor, and one update on each whole rollout with α = 0.5."""
    q, state, age, learns_all = Q.copy(), 0, 0, learn_from == "all"
    for _ in range(rollouts):
        acting, values, path = searched(q, act_depth), searched(q, depth - 1 + learns_all), []
        for _ in range(horizon):
            action = acting[state].argmax()
            after, age = MOVES[state, action], age + 1
            ended = ENDS[after] or age == 3
            path.append((state, action, 0 if ENDS[after] else values[after].max(), ended))
            state, age = (0, 0) if ended else (after, age)

        def returned(t, n, path=path):
            here, action, value, ended = path[t]
            if not (ended or t + 1 == horizon or (n == 1 and not trace)):
                share = trace or 1
                value = (1 - share) * value + share * returned(t + 1, n - 1)
            return REWARDS[here, action] + DISCOUNT * value

        change = np.zeros_like(q)
        for t, (here, action, *_) in enumerate(path):
            errors = np.where(LEGAL[here] & learns_all, values[here] - q[here], 0)
            if trace or n_step > 1 or not learns_all:
                errors[action] = returned(t, n_step) - q[here, action]
            change[here] += errors
        q += 0.5 * change / horizon
    return q


@pytest.mark.parametrize(
    ("depth", "act_depth", "learn_from", "returns"),
    [
        (1, 0, "taken", {"trace": 0.6}),
        (3, 1, "taken", {"n_step": 2}),
        (2, 2, "all", {}),
        (1, 1, "all", {"trace": 0.6}),
    ],
)
@pytest.mark.slow_after(3)
def test_updates_are_those_of_a_loop_in_numpy(depth, act_depth, learn_from, returns):
    experiment = mq.Experiment(
        env=ENV,
        q=mq.LinearQ(Tabular(7), Q.T),
        source=Rollouts(2, 5, epsilon=0.0, **returns),
        rule=mq.QLearning(0.5),
        lookahead=mq.Lookahead(depth),
        act_depth=act_depth,
        learn_from=learn_from,
        discount=DISCOUNT,
        steps=64,
        batch_size=10,
    )
    run = mq.train(jax.random.split(KEY, 2), experiment)
    expected = by_hand(6, 5, depth, act_depth, learn_from, **returns)
    np.testing.assert_allclose(run.q.weights, [expected.T] * 2, atol=1e-5)
    assert run.metrics["step"][0].tolist() == [10, 20, 30, 40, 50, 60]


def test_every_step_is_used_once_in_each_epoch():
    """With γ = 0 and a reward of 1, a pair that is used k times is worth 1 − (1 − α)^k."""
    ring = mq.envs.FiniteMDP(np.roll(np.eye(6), 1, 1)[:, None], np.ones((6, 1)), start=np.eye(6)[0])
    parts = {"q": mq.LinearQ.zeros(Tabular(6), 1), "rule": mq.QLearning(0.5), "discount": 0}
    experiment = mq.Experiment(env=ring, source=Rollouts(2, 5, 0.0, epochs=3), steps=10, **parts)
    np.testing.assert_allclose(mq.train(KEY, experiment).q.weights[0], [1 - 0.5**6] * 5 + [0])


@pytest.mark.slow_after(0)
def test_replay_acts_by_the_tree_and_learns_from_every_action():
    parts = {"q": mq.LinearQ(Tabular(7), Q.T), "env": ENV, "discount": DISCOUNT, "steps": 30}
    parts |= {"source": Replay(4, 0.0), "eval_episodes": 1, "log_points": 1}

    def greedy_return(depth, state=0, total=0):
        for _ in range(3):
            action = searched(Q, depth)[state].argmax()
            state, total = MOVES[state, action], total + REWARDS[state, action] * ~ENDS[state]
        return total

    assert greedy_return(0) != greedy_return(3)
    metrics = mq.train(KEY, mq.Experiment(rule=mq.QLearning(0), act_depth=3, **parts)).metrics
    np.testing.assert_allclose(metrics["episode_return"], greedy_return(3), rtol=1e-5)
    np.testing.assert_allclose(metrics["eval_return"], greedy_return(3), rtol=1e-5)

    parts |= {"source": mq.sources.Buffer([0], [1]), "steps": 1, "lookahead": mq.Lookahead(2)}
    q = mq.train(KEY, mq.Experiment(rule=mq.QLearning(1), learn_from="all", **parts)).q
    np.testing.assert_allclose(q(0), np.where(LEGAL, searched(Q, 2), Q)[0], rtol=1e-5)


@pytest.mark.optimised
def test_acting_on_a_trees_lucky_draws_biases_no_target():
    """Action 0 pays 0.4, and action 1 pays 0 or 1. A search takes action 1 when it drew the 1."""
    env = mq.envs.FiniteMDP(np.full((2, 2, 2), 0.5), [[[0.4, 0.4], [0, 1]]] * 2)
    parts = {"q": mq.LinearQ.zeros(Tabular(2), 2), "source": Rollouts(8, 8, 0.0, trace=0.65)}
    parts |= {"rule": mq.QLearning(mq.Decaying(0.1)), "act_depth": 1, "learn_from": "all"}
    q = mq.train(KEY, mq.Experiment(env=env, discount=0, steps=50_000, **parts)).q
    np.testing.assert_allclose(q(0), [0.4, 0.5], atol=0.03)


@pytest.mark.optimised
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.slow_after(1)
def test_the_taken_actions_target_is_its_return_on_average_in_a_random_problem(depth):
    """With one action, learning from all must do as learning from the one taken, a level deeper."""
    moves = np.random.default_rng(1).dirichlet(np.ones(4), (4, 1))
    env = mq.envs.FiniteMDP(moves, np.zeros((4, 1)), start=np.eye(4)[0])
    q, step = np.array([4.0, -3, 0, 2]), DISCOUNT * moves[:, 0]
    parts = {"q": mq.LinearQ(Tabular(4), q[None]), "lookahead": mq.Lookahead(depth), "env": env}
    parts |= {"source": Rollouts(2**15, 2, 0.0, trace=0.8), "steps": 2**16, "batch_size": 2**16}
    rule = mq.QLearning(1)
    run = mq.train(KEY, mq.Experiment(rule=rule, learn_from="all", discount=DISCOUNT, **parts))

    one_step = step @ np.linalg.matrix_power(step, depth) @ q
    first = (0.2 * one_step + 0.8 * step @ one_step - q) * np.eye(4)[0]
    second = (one_step - q) * moves[0, 0]
    np.testing.assert_allclose(run.q.weights[0], q + (first + second) / 2, atol=0.02)


@pytest.mark.slow_after(0)
def test_resets_on_demand_give_the_episodes_of_resets_on_every_step(monkeypatch):
    """A sliding puzzle is scrambled in a loop. At a limit of 3, all 64 actors end at once."""
    settings = {"problem": "jumanji/SlidingTilePuzzle-v0", "features": "tuples", "steps": 64 * 8}
    settings |= {"env_params": {"grid_size": 2, "num_random_moves": 3, "observation": "puzzle"}}
    settings |= {"source": "rollouts", "actors": 64, "horizon": 4, "bins": 4, "time_limit": 3}
    on_demand = mq.train(KEY, mq.experiment(settings))
    monkeypatch.setattr("mqjax._xla.layout.restarts_on_demand", lambda *_: False)
    always = jax.jit(lambda key: mq.train(key, mq.experiment(settings)))(KEY)
    assert on_demand.metrics["episodes"].sum() > 128
    chex.assert_trees_all_close(on_demand.q.weights, always.q.weights, atol=1e-5)


def pqn_network(weights, seen):
    """As in PQN's code, with XLA's own convolution."""

    def normed(x, gain, shift):
        return jax.nn.relu(jax.nn.standardize(x, epsilon=1e-6) * gain + shift)

    (filters, bias), dense, head = weights.layers
    kernel = filters.T.reshape(3, 3, -1, 16)
    x = jax.lax.conv_general_dilated(
        seen, kernel, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC")
    )
    x = normed(x + bias, *weights.norms[0]).transpose(0, 3, 1, 2).reshape(len(seen), -1)
    return normed(x @ dense[0].T + dense[1], *weights.norms[1]) @ head[0].T + head[1]


class FixedStart(eqx.Module):
    """Breakout, which is deterministic but for its start."""

    game: mq.envs.Gymnax
    num_actions, narrow_dtype = 3, jnp.bool_

    def reset(self, key):
        return self.game.reset(KEY)

    def step(self, key, state, action):
        return self.game.step(key, state, action)

    def observe(self, state):
        return self.game.observe(state)


@pytest.mark.slow
def test_an_update_of_the_preset_is_pqns():
    settings = {"problem": "Breakout-MinAtar", "preset": "pqn", "actors": 2, "batch_size": 64}
    built = mq.experiment(settings | {"steps": 64, "epsilon_fraction": 0, "epsilon_end": 0})
    q = built.q.with_weights(built.q.weights)
    parts = {name: getattr(built, name) for name in ("source", "rule", "discount", "batch_size")}
    trained = mq.train(KEY, mq.Experiment(env=FixedStart(built.env), q=q, steps=64, **parts)).q

    (env, params), weights, steps = gymnax.make("Breakout-MinAtar"), q.parameters, []
    start = built.env.reset(KEY)
    seen, state = env.get_obs(start), start
    for _ in range(33):
        values = pqn_network(weights, seen[None])[0]
        after, state, reward, done, _ = env.step_env(KEY, state, values.argmax(), params)
        steps.append((seen, values.argmax(), values.max(), reward, done))
        seen, state = (env.get_obs(start), start) if done else (after, state)
    seen, actions, best, rewards, done = map(np.array, zip(*steps, strict=True))
    returns = best.copy()
    for t in reversed(range(32)):
        returns[t] = rewards[t] + 0.99 * ~done[t] * (0.35 * best[t + 1] + 0.65 * returns[t + 1])
    assert done.any()

    def loss(weights):
        taken = pqn_network(weights, seen[:32])[np.arange(32), actions[:32]]
        return jnp.mean((taken - returns[:32]) ** 2) / 2

    radam = optax.radam(optax.linear_schedule(5e-4, 0, 2))
    optimizer = optax.chain(optax.clip_by_global_norm(10), radam)
    moments = optimizer.init(weights)
    for _ in range(2):
        change, moments = optimizer.update(jax.grad(loss)(weights), moments)
        weights = optax.apply_updates(weights, change)
    changes = [jax.tree.map(jnp.subtract, x, q.parameters) for x in (trained.parameters, weights)]
    assert abs(changes[1].layers[0][0]).max() > 1e-5
    chex.assert_trees_all_close(*changes, rtol=1e-2, atol=2e-7)


SMALL = {"problem": "FrozenLake-v1", "source": "rollouts", "actors": 4, "horizon": 8, "seeds": 2}
SMALL |= {"steps": 1000, "log_points": 4, "initial_weights": 1, "batch_size": 4, "trace": 0.5}


def test_a_run_resumes_to_the_same_results_and_counts_its_calls(tmp_path):
    settings = SMALL | {"act_depth": 1, "learn_from": "all", "breadth": 2}
    for task in mq.plan(settings, tmp_path).tasks:
        with jax.default_device(task.group.slots[0]):
            training = Training(task.group, task.chunk)
            training._advance(3 * task.group.experiment.block)
        Store(tmp_path).prepare()
        sweep_run._checkpoint(Store(tmp_path), task, training)
    plan = mq.plan(settings, tmp_path)
    assert "2 from checkpoints" in repr(plan) and "steps=1,000 is run as 992" in repr(plan)
    results = mq.sweep(settings, tmp_path)
    mq.sweep(settings, tmp_path / "unbroken")
    assert_same_results(tmp_path, tmp_path / "unbroken")
    # Nine turns for eight steps. Each is one real step, and two draws of each of four actions.
    assert results["simulator_calls"].max() == 992 * 9 // 8 * (1 + 2 * 4)


def test_memory_does_not_grow_with_steps():
    settings = {"problem": "Breakout-MinAtar", "seeds": 1, "log_points": 10}
    short, long = (mq.plan(settings | {"steps": steps}) for steps in (1e5, 1e9))
    assert short.training_bytes == long.training_bytes
    (config,) = short.grid.configs.values()
    assert (config.settings.preset, config.settings.network) == ("pqn", "cnn")


def test_images_are_stored_as_flags_and_dqn_steps_once_for_each_update():
    dqn = mq.experiment({"problem": "Breakout-MinAtar", "preset": "dqn", "steps": 1000})
    streams = Stream.from_seeds(jnp.zeros(1, "u4"))
    seen, _ = jax.eval_shape(lambda: dqn.source.start(dqn.context, streams)).ring
    assert seen.observation.dtype == seen.after.dtype == bool
    assert dqn.simulator_calls(1000) == 1000 + dqn.block


NETWORK = {"problem": "Catch-bsuite", "features": "network", "rule": "q-learning", "trace": 0}
NETWORK |= {"hidden_units": 4, "steps": 96, "initial_weights": None}
CHANGES = [
    ({}, {"actors": 2}),
    ({}, {"horizon": 4}),
    ({}, {"epochs": 2}),
    ({}, {"trace": 0.9}),
    ({"trace": 0}, {"n_step": 3}),
    ({}, {"schedule": "linear"}),
    ({}, {"gradient_clip": 0.01}),
    ({"optimizer": "adam"}, {"optimizer": "radam"}),
    ({}, {"act_depth": 1}),
    ({"act_depth": 1}, {"breadth": 3}),
    ({"act_depth": 1}, {"sampling": "common"}),
    ({}, {"learn_from": "all"}),
    ({"eval_episodes": 200}, {"eval_depth": 2}),
    ({"source": "replay"}, {"store": "transitions"}),
    ({"source": "replay", "model": "learned"}, {"act_depth": 2}),
    ({"source": "replay", "rule": "target-network"}, {"rule": "double-q", "target_period": 100}),
    (NETWORK, {"network": "cnn"}),
    (NETWORK, {"layer_norm": True}),
]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("base", "change"), CHANGES, ids=[str(change) for _, change in CHANGES])
def test_each_setting_changes_the_run(base, change):
    results = mq.sweep(SMALL | base | {"variants": [{}, change]})
    column = "eval_return" if "eval_depth" in change else "weight_norm"
    first, second = (runs[column].to_numpy() for _, runs in results.groupby("config_id"))
    assert abs(first - second).max() > 1e-5 and not results["diverged"].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_step": 2}, "two kinds of return"),
        ({"trace": 0, "n_step": 9}, "horizon=8 is too short"),
        ({"batch_size": 5}, "batch_size=5 does not divide"),
        ({"steps": 10}, "less than one rollout"),
        ({"actors": 1e7, "steps": 1e9}, "more than the limit"),
        ({"rule": "double-q"}, "rollouts fix"),
        ({"depth": 2, "estimator": "double"}, "does not reach the max"),
        ({"model": "learned"}, "not fitted on rollouts"),
        ({"source": "replay", "store": "transitions", "depth": 2}, "keeps none"),
        ({"source": "replay", "model": "learned", "learn_from": "all"}, "in the simulator"),
        ({"features": "network", "network": "cnn"}, "needs a grid"),
        ({"problem": "cartpole", "features": "tuples"}, "needs a board"),
        ({"source": "replay", "rule": "double-q", "optimizer": "adam"}, "needs a target_period"),
        ({"act_depth": 40}, "simulator calls"),
        ({"layer_norm": "maybe"}, "is not true or false"),
        ({"gradient_clip": -1}, "gradient_clip=-1"),
        ({"initial_q": "absent.safetensors"}, "holds no q"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_compiles(settings, message, compilations):
    with pytest.raises(ValueError, match=message):
        mq.sweep(SMALL | settings)
    assert not compilations


@pytest.mark.slow_after(0)
def test_a_run_goes_on_from_a_saved_q(tmp_path):
    settings = {"problem": "Catch-bsuite", "preset": "pqn", "network": "cnn", "hidden_units": 4}
    settings |= {"actors": 4, "steps": 128, "learning_rate": 0}
    drawn = mq.experiment(settings).q
    ids = []
    for scale in 1, 2:
        mq.save_q(tmp_path / "q", drawn.with_weights(scale * drawn.weights))
        ids += mq.plan(settings | {"initial_q": tmp_path / "q"}).grid.configs
    run = mq.train(KEY, mq.experiment(settings | {"initial_q": tmp_path / "q"}))
    np.testing.assert_array_equal(run.q.weights, 2 * drawn.weights)
    np.testing.assert_array_equal(mq.load_q(tmp_path / "q").weights, run.q.weights)
    assert ids[0] != ids[1]
