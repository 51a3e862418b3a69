"""Each feature map, and multi Q-learning over any gymnax environment, in plain JAX."""

import itertools

import gymnax
import jax
import jax.numpy as jnp
import numpy as np

from peers.tasks import DISCOUNT


def dense(phi):
    """q(weights, observation), and weights + amount · φ in the row of one action."""
    return lambda w, obs: w @ phi(obs), lambda w, obs, a, amount: w.at[a].add(amount * phi(obs))


def fractions(obs, low, high):
    return jnp.clip((obs - np.array(low)) / np.subtract(high, low), 0, 1)


def grid(counts, dimensions):
    return np.array(list(itertools.product(range(counts), repeat=dimensions)), np.float32)


def gaussian(low, high, bins):
    def phi(obs):
        cells = (obs - np.array(low)) / np.subtract(high, low) * bins - 0.5
        bumps = jnp.exp(-0.5 * ((cells - grid(bins, len(low))) ** 2).sum(1) / min(1, bins / 4) ** 2)
        return bumps / jnp.linalg.norm(bumps)

    return dense(phi)


def fourier(low, high, order):
    waves = grid(order + 1, len(low))
    return dense(lambda obs: jnp.cos(np.pi * waves @ fractions(obs, low, high)) / len(waves) ** 0.5)


def polynomial(low, high, order):
    def phi(obs):
        powers = jnp.vander(2 * fractions(obs, low, high) - 1, order + 1, increasing=True)
        terms = powers[np.arange(len(low)), grid(order + 1, len(low)).astype(int)].prod(1)
        return terms / len(terms) ** 0.5

    return dense(phi)


def tile(low, high, bins, tilings=8):
    """By its indices, as anyone would write it."""
    shifts = np.outer(range(tilings), np.arange(1, 2 * len(low), 2)) % tilings / tilings
    strides = (bins + 1) ** np.arange(len(low), -1, -1)

    def active(obs):
        cells = (fractions(obs, low, high) * bins + shifts).astype(int)
        return np.arange(tilings) * strides[0] + (cells * strides[1:]).sum(1)

    return (
        lambda w, obs: w[:, active(obs)].sum(1) / tilings**0.5,
        lambda w, obs, a, amount: w.at[a, active(obs)].add(amount / tilings**0.5),
    )


def make_target(env, params, q):
    def target(key, weights, state, action, depth):
        key, child_key = jax.random.split(key)
        obs, state, reward, ended, _ = env.step_env(key, state, action, params)
        if depth == 1:
            values = q(weights, obs)
        else:
            values = jax.vmap(lambda k, a: target(k, weights, state, a, depth - 1))(
                jax.random.split(child_key, env.num_actions), jnp.arange(env.num_actions)
            )
        return reward + DISCOUNT * jnp.where(ended, 0.0, values.max())

    return target


def make_targets(env_id, features, depth, states, actions, weights):
    target = make_target(*gymnax.make(env_id), features[0])
    batched = jax.jit(jax.vmap(lambda k, w, s, a: target(k, w, s, a, depth), (0, None, 0, 0)))
    keys = jax.random.split(jax.random.key(0), len(actions))
    return lambda: batched(keys, weights, states, actions)


def make_train(env_id, features, depth, seeds, steps, shape, rate):
    (env, params), (q, add) = gymnax.make(env_id), features
    target, capacity = make_target(env, params, q), steps // 5

    def step(carry, t):
        key, weights, obs, state, replay = carry
        key, k_explore, k_action, k_env, k_sample, k_tree = jax.random.split(key, 6)
        epsilon = jnp.maximum(0.05, 1 - 0.95 * t / (steps / 2))
        action = jnp.where(
            jax.random.uniform(k_explore) < epsilon,
            jax.random.randint(k_action, (), 0, env.num_actions),
            jnp.argmax(q(weights, obs)),
        )
        replay = jax.tree.map(lambda r, x: r.at[t % capacity].set(x), replay, (state, action))
        obs, state, *_ = env.step(k_env, state, action, params)
        index = jax.random.randint(k_sample, (), 0, jnp.minimum(t + 1, capacity))
        root, a = jax.tree.map(lambda r: r[index], replay)
        seen = env.get_obs(root)
        error = target(k_tree, weights, root, a, depth) - q(weights, seen)[a]
        return (key, add(weights, seen, a, rate * error), obs, state, replay), None

    def run(key):
        obs, state = env.reset(key, params)
        replay = jax.tree.map(lambda x: jnp.full((capacity, *jnp.shape(x)), x), (state, 0))
        start = key, jnp.zeros(shape), obs, state, replay
        return jax.lax.scan(step, start, jnp.arange(steps))[0][1]

    batched = jax.jit(jax.vmap(run))
    return lambda: batched(jax.random.split(jax.random.key(0), seeds))
