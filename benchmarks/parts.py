"""Time each feature map and three adapted environments beside plain JAX, small and large.

python benchmarks/parts.py [WORD ...] runs the cases whose names hold one of the words. Each cell
is our time, and in brackets the plain version's over ours.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import timing
from peers import plain_parts
from peers.tasks import DISCOUNT

import mqjax as mq

DEPTH, RATE, ROOTS, SEEDS_AND_STEPS = 3, 0.01, (256, 8192), ((1, 5000), (64, 400))
CAR, POLE = "MountainCar-v0", "CartPole-v1"


def built_in(env_id, name, size):
    env = mq.envs.make(env_id, **{"gravity": 9.8} if env_id == POLE else {})  # the adapter
    features = getattr(mq.features, name.capitalize())(env.low, env.high, size)
    return env_id, env, features, getattr(plain_parts, name)(env.low, env.high, size)


def function(env_id, phi):
    env = mq.envs.make(env_id)
    return env_id, env, mq.features.Function(phi, env), plain_parts.dense(phi)


def pixels(observation):
    return observation.ravel() / 4


CASES = {
    "MountainCar, Gaussian, 36": lambda: built_in(CAR, "gaussian", 6),
    "MountainCar, tile, 648": lambda: built_in(CAR, "tile", 8),
    "CartPole, tile, 52,488": lambda: built_in(POLE, "tile", 8),
    "MountainCar, Fourier, 16": lambda: built_in(CAR, "fourier", 3),
    "CartPole, Fourier, 625": lambda: built_in(POLE, "fourier", 4),
    "MountainCar, polynomial, 16": lambda: built_in(CAR, "polynomial", 3),
    "CartPole, polynomial, 625": lambda: built_in(POLE, "polynomial", 4),
    "Catch, function, 50": lambda: function("Catch-bsuite", pixels),
    "Breakout, function, 400": lambda: function("Breakout-MinAtar", pixels),
}


def target_calls(env_id, env, features, plain, roots):
    key, rng = jax.random.key(0), np.random.default_rng(0)
    buffer = mq.sources.Buffer.from_random_play(key, env, roots)
    weights = jnp.array(rng.normal(size=(env.num_actions, features.size)), "f")
    arguments = key, env, mq.LinearQ(features, weights), buffer.states, buffer.actions
    calls = {
        "plain": plain_parts.make_targets(env_id, plain, DEPTH, *arguments[3:], weights),
        "mqjax": lambda: mq.build_targets(*arguments, depth=DEPTH, discount=DISCOUNT),
    }
    # Rounding can tip a rare leaf into another tile, or over the edge of termination.
    assert np.isclose(*(call() for call in calls.values()), atol=1e-3).mean() > 0.99
    return calls


def training_calls(env_id, env, features, plain, seeds, steps):
    experiment = mq.Experiment(
        env=env,
        q=(q := mq.LinearQ.zeros(features, env.num_actions)),
        source=mq.sources.Replay(steps // 5, mq.sources.Exploration(steps=steps / 2)),
        rule=mq.QLearning(RATE),
        lookahead=mq.Lookahead(DEPTH),
        discount=DISCOUNT,
        steps=steps,
        log_points=1,
    )
    keys = jax.random.split(jax.random.key(0), seeds)
    calls = {
        "plain": plain_parts.make_train(env_id, plain, DEPTH, seeds, steps, q.weights.shape, RATE),
        "mqjax": lambda: mq.train(keys, experiment).q.weights,
    }
    jax.block_until_ready([call() for call in calls.values()])
    return calls


def cell(calls, units, rounds):
    times = timing.best_times(calls, rounds)
    return f"{1e9 * times['mqjax'] / units:,.0f} ({times['plain'] / times['mqjax']:.1f}×)"


def main():
    timing.heading(
        "Environment, features, K",
        *(f"ns/target, {roots:,} roots" for roots in ROOTS),
        *(f"ns/update, {seeds} × {steps:,} steps" for seeds, steps in SEEDS_AND_STEPS),
    )
    for name, make in CASES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            case = make()
            targets = (cell(target_calls(*case, roots), roots, 15) for roots in ROOTS)
            training = (cell(training_calls(*case, *x), x[0] * x[1], 3) for x in SEEDS_AND_STEPS)
            timing.row(name, *targets, *training)


if __name__ == "__main__":
    main()
