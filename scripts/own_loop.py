"""Multi Q-learning on CartPole as one page of plain JAX, for those who want their own loop.

Only the target comes from mqjax. With ETA above 0 this is Regularized Q-learning as well.
"""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import mqjax as mq

DEPTH, DISCOUNT, LEARNING_RATE, ETA = 4, 0.99, 0.03, 0.0
STEPS, CAPACITY, SEEDS = 100_000, 20_000, 4

env = mq.envs.make("CartPole-v1")
features = mq.features.Gaussian(env.low, env.high, bins=2)


class Agent(NamedTuple):
    weights: jax.Array  # [actions, features]
    state: mq.envs.CartPoleState
    age: jax.Array  # of the episode, which on CartPole is its return too
    buffer: tuple[mq.envs.CartPoleState, jax.Array]  # states and actions, but no outcomes


def q(weights, observation):
    return weights @ features(observation)


def play(key, agent, step):
    """One ε-greedy step. Also return the episode's length if it ends, and otherwise 0."""
    explore_key, action_key, step_key, reset_key = jax.random.split(key, 4)
    epsilon = jnp.maximum(1 - step / (STEPS / 2), 0.05)
    action = jnp.where(
        jax.random.bernoulli(explore_key, epsilon),
        jax.random.randint(action_key, (), 0, env.num_actions),
        q(agent.weights, env.observe(agent.state)).argmax(),
    )
    pair, slot = (agent.state, action), step % CAPACITY
    buffer = jax.tree.map(lambda slots, new: slots.at[slot].set(new), agent.buffer, pair)

    state, _, terminated = env.step(step_key, agent.state, action)
    age = agent.age + 1
    ended = terminated | (age == env.time_limit)
    state = jax.tree.map(lambda new, old: jnp.where(ended, new, old), env.reset(reset_key), state)
    return Agent(agent.weights, state, jnp.where(ended, 0, age), buffer), jnp.where(ended, age, 0)


def learn(key, weights, states, actions):
    """One gradient step towards the targets of a batch of pairs."""
    targets = mq.build_targets(
        key, env, lambda seen: q(weights, seen), states, actions, depth=DEPTH, discount=DISCOUNT
    )

    def loss(weights):
        values = jax.vmap(lambda s, a: q(weights, env.observe(s))[a])(states, actions)
        return (jnp.mean((targets - values) ** 2) + ETA * jnp.sum(weights**2)) / 2

    return weights - LEARNING_RATE * jax.grad(loss)(weights)


def train(key):
    def one_step(agent, step):
        play_key, draw_key, tree_key = jax.random.split(jax.random.fold_in(steps_key, step), 3)
        agent, length = play(play_key, agent, step)
        slots = jax.random.randint(draw_key, (1,), 0, jnp.minimum(step + 1, CAPACITY))
        pairs = jax.tree.map(lambda x: x[slots], agent.buffer)
        return agent._replace(weights=learn(tree_key, agent.weights, *pairs)), length

    start_key, steps_key = jax.random.split(key)
    state = env.reset(start_key)
    buffer = jax.tree.map(lambda x: jnp.zeros(CAPACITY, x.dtype), (state, jnp.int32(0)))
    agent = Agent(jnp.zeros((env.num_actions, features.size)), state, jnp.int32(0), buffer)
    return jax.lax.scan(one_step, agent, jnp.arange(STEPS))[1]


if __name__ == "__main__":
    lengths = jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), SEEDS))
    windows = lengths.reshape(SEEDS, 20, -1)
    returns = windows.sum((0, 2)) / (windows > 0).sum((0, 2))
    plt.plot(jnp.arange(1, 21) * (STEPS // 20), returns)
    plt.gca().set(xlabel="step", ylabel="episode return")
    Path("results").mkdir(exist_ok=True)
    plt.savefig("results/own-loop.png")
