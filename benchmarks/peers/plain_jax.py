"""Multi Q-learning as one would first write it in JAX, on gymnax."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np

from peers.tasks import DISCOUNT, grid


def make_parts(task):
    env, params = gymnax.make(task.env_id)
    centres, sigma = grid(task)
    centres = np.stack(np.meshgrid(*centres, indexing="ij"), -1).reshape(-1, len(sigma))

    def features(obs):
        phi = jnp.exp(-0.5 * (((obs - centres) / sigma) ** 2).sum(-1))
        return phi / jnp.linalg.norm(phi)

    def target(key, weights, state, action, depth):
        key, child_key = jax.random.split(key)
        obs, state, reward, _, _ = env.step_env(key, state, action, params)
        if depth == 1:
            values = weights @ features(obs)
        else:
            values = jax.vmap(lambda k, a: target(k, weights, state, a, depth - 1))(
                jax.random.split(child_key, task.num_actions), jnp.arange(task.num_actions)
            )
        return reward + DISCOUNT * jnp.where(env.is_terminated(state, params), 0.0, values.max())

    return env, params, features, target


def make_targets(task, depth, states, actions, weights):
    env, params, _, target = make_parts(task)
    state_type = type(env.reset(jax.random.key(0), params)[1])
    names = [name for name in state_type.__dataclass_fields__ if name != "time"]
    roots = state_type(time=jnp.zeros(len(actions), int), **dict(zip(names, jnp.array(states.T))))
    keys = jax.random.split(jax.random.key(0), len(actions))
    batched = jax.jit(jax.vmap(lambda k, w, s, a: target(k, w, s, a, depth), (0, None, 0, 0)))
    weights, actions = jnp.array(weights), jnp.array(actions)
    return lambda: batched(keys, weights, roots, actions)


def make_train(task, depth, seeds, steps):
    env, params, features, target = make_parts(task)
    capacity = steps // 5

    def step(carry, t):
        key, weights, obs, state, replay = carry
        key, k_explore, k_action, k_env, k_sample, k_tree = jax.random.split(key, 6)
        epsilon = jnp.maximum(0.05, 1 - 0.95 * t / (steps / 2))
        action = jnp.where(
            jax.random.uniform(k_explore) < epsilon,
            jax.random.randint(k_action, (), 0, task.num_actions),
            jnp.argmax(weights @ features(obs)),
        )
        replay = jax.tree.map(lambda r, x: r.at[t % capacity].set(x), replay, (state, action))
        obs, state, *_ = env.step(k_env, state, action, params)
        index = jax.random.randint(k_sample, (), 0, jnp.minimum(t + 1, capacity))
        root, a = jax.tree.map(lambda r: r[index], replay)
        phi = features(env.get_obs(root))
        error = target(k_tree, weights, root, a, depth) - weights[a] @ phi
        return (key, weights.at[a].add(task.learning_rate * error * phi), obs, state, replay), None

    def run(key):
        obs, state = env.reset(key, params)
        weights = jnp.zeros((task.num_actions, features(obs).size))
        replay = jax.tree.map(lambda x: jnp.full(capacity, x), (state, 0))
        return jax.lax.scan(step, (key, weights, obs, state, replay), jnp.arange(steps))[0][1]

    batched = jax.jit(jax.vmap(run))
    return lambda: batched(jax.random.split(jax.random.key(0), seeds))
