"""A peer: PQN (Gallici et al., arXiv:2407.04811) on gymnax's MinAtar, one seed in plain JAX.

The defaults are that paper's. With --depth n, each visited state gets a tree for every action:
play follows the trees, the action taken learns from its lambda-return and the others from their trees.
"""

import argparse
import json
import time

import gymnax
import jax
import jax.numpy as jnp
import optax
from jax import lax

DEFAULTS = dict(
    game="Breakout",
    steps=1e6,
    seed=0,
    depth=0,
    breadth=1,
    common=1,
    actors=128,
    horizon=32,
    epochs=2,
    batch_size=128,
    learning_rate=5e-4,
    trace=0.65,
    episodes=64,
    seeds=1,  # more go side by side under vmap, and only their time is reported
    conv=0,  # 1 takes lax.conv, which may be faster on a GPU
)
DISCOUNT = 0.99

parser = argparse.ArgumentParser()
for name, default in DEFAULTS.items():
    parser.add_argument("--" + name, type=type(default), default=default)
c = parser.parse_args()
env, params = gymnax.make(c.game + "-MinAtar")
A, CHANNELS = env.num_actions, env.observation_space(params).shape[-1]
ROUNDS, BATCHES = (
    int(c.steps) // (c.actors * c.horizon),
    c.epochs * c.actors * c.horizon // c.batch_size,
)
optimizer = optax.chain(
    optax.clip_by_global_norm(10),
    optax.radam(optax.linear_schedule(c.learning_rate, 0.0, ROUNDS * BATCHES)),
)


def init(key):
    he, keys = jax.nn.initializers.he_normal(), jax.random.split(key, 3)
    hidden = lambda key, shape: (
        he(key, shape),
        jnp.zeros(shape[1]),
        jnp.ones(shape[1]),
        jnp.zeros(shape[1]),
    )
    head = jax.nn.initializers.lecun_normal()(keys[2], (128, A)), jnp.zeros(A)
    return hidden(keys[0], (9 * CHANNELS, 16)), hidden(keys[1], (1024, 128)), head


def q(weights, obs):
    """The 3 x 3 convolution is a product with patches: inside a scan on CPU, lax.conv is far slower."""
    layer = lambda x, w, b, gain, shift: jax.nn.relu(
        jax.nn.standardize(x @ w + b, epsilon=1e-6) * gain + shift
    )
    (conv, dense, (w, b)), x = weights, obs.reshape(-1, 10, 10, CHANNELS).astype(jnp.float32)
    patches = jnp.concatenate([x[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)], -1)
    if c.conv:
        kernel, axes = conv[0].reshape(3, 3, CHANNELS, 16), ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=axes) + conv[1]
        x = jax.nn.relu(jax.nn.standardize(x, epsilon=1e-6) * conv[2] + conv[3]).reshape(-1, 1024)
    else:
        x = layer(patches.reshape(-1, 9 * CHANNELS), *conv).reshape(-1, 1024)
    return (layer(x, *dense) @ w + b).reshape(*obs.shape[:-3], A)


def target(weights, key, state, action, depth):
    key, below = jax.random.split(key)
    obs, state, reward, *_ = env.step_env(key, state, action, params)
    values = q(weights, obs) if depth == 1 else targets(weights, below, state, depth - 1)
    return reward + DISCOUNT * jnp.where(env.is_terminated(state, params), 0.0, values.max())


def targets(weights, key, state, depth):
    keys = jax.random.split(key, c.breadth if c.common else (A, c.breadth))
    mean = lambda keys, a: jax.vmap(lambda k: target(weights, k, state, a, depth))(keys).mean()
    return jax.vmap(mean, (None if c.common else 0, 0))(keys, jnp.arange(A))


def play(weights, key, obs, states, depth, epsilon):
    count = len(obs)
    k_tree, k_explore, k_ties, k_step = jax.random.split(key, 4)
    search = jax.vmap(lambda k, state: targets(weights, k, state, depth))
    values = search(jax.random.split(k_tree, count), states) if depth else q(weights, obs)
    allowed = (values == values.max(1, keepdims=True)) | (
        jax.random.uniform(k_explore, (count, 1)) < epsilon
    )
    actions = jnp.where(allowed, jax.random.uniform(k_ties, (count, A)), -1).argmax(1)
    step = jax.vmap(env.step, (0, 0, 0, None))
    return values, actions, step(jax.random.split(k_step, count), states, actions, params)[:5]


def reset(key, count):
    return jax.vmap(env.reset, (0, None))(jax.random.split(key, count), params)


@jax.jit
def one_round(carry, index):
    weights, moments, actors, key = carry
    epsilon = jnp.maximum(0.05, 1 - 0.95 * index / (0.1 * ROUNDS))
    key, k_play, k_order = jax.random.split(key, 3)

    def act(actors, key):
        obs, states, score = actors
        values, actions, (after, states, reward, ended, cut) = play(
            weights, key, obs, states, c.depth, epsilon
        )
        done, score, taken = ended | cut, score + reward, jax.nn.one_hot(actions, A) > 0
        reward = jnp.where(
            cut & ~ended, (values * taken).sum(1), reward
        )  # a time limit is no ending
        return (after, states, jnp.where(done, 0, score)), (
            obs,
            values,
            taken,
            reward,
            done,
            done * score,
        )

    def backward(later, now):
        (returns, best), (values, reward, done) = later, now
        returns = reward + DISCOUNT * jnp.where(done, 0, (1 - c.trace) * best + c.trace * returns)
        return (returns, values.max(1)), returns

    actors, (obs, values, taken, reward, done, scores) = lax.scan(
        act, actors, jax.random.split(k_play, c.horizon)
    )
    last = q(weights, actors[0]).max(1)
    returns = lax.scan(backward, (last, last), (values, reward, done), reverse=True)[1]
    data = (
        obs,
        jnp.where(taken, returns[..., None], values),
        jnp.full(taken.shape, 1 / A) if c.depth else taken,
    )
    data = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), data)

    def learn(carry, rows):
        (weights, moments), (obs, wanted, share) = carry, jax.tree.map(lambda x: x[rows], data)
        gradient = jax.grad(lambda w: 0.5 * (share * (q(w, obs) - wanted) ** 2).sum(1).mean())(
            weights
        )
        change, moments = optimizer.update(gradient, moments, weights)
        return (optax.apply_updates(weights, change), moments), None

    rows = jax.vmap(lambda k: jax.random.permutation(k, c.actors * c.horizon))(
        jax.random.split(k_order, c.epochs)
    )
    (weights, moments), _ = lax.scan(learn, (weights, moments), rows.reshape(BATCHES, -1))
    return (weights, moments, actors, key), jnp.array([scores.sum(), done.sum()])


def evaluate(weights, depth):
    def step(carry):
        key, obs, states, alive, total = carry
        key, now = jax.random.split(key)
        obs, states, reward, ended, cut = play(weights, now, obs, states, depth, 0.0)[2]
        return key, obs, states, alive & ~ended & ~cut, total + alive * reward

    start = (
        jax.random.key(99),
        *reset(jax.random.key(98), c.episodes),
        jnp.ones(c.episodes, bool),
        jnp.zeros(c.episodes),
    )
    return round(float(lax.while_loop(lambda carry: carry[3].any(), step, start)[4].mean()), 1)


def begin(key):
    k_weights, k_reset, key = jax.random.split(key, 3)
    weights = init(k_weights)
    return weights, optimizer.init(weights), (*reset(k_reset, c.actors), jnp.zeros(c.actors)), key


if __name__ == "__main__":
    if c.seeds == 1:
        carry = begin(jax.random.key(c.seed))
    else:
        carry = jax.vmap(begin)(jax.random.split(jax.random.key(c.seed), c.seeds))
        one_round = jax.jit(jax.vmap(one_round, (0, None)))
    compiled, log = one_round.lower(carry, 0).compile(), []
    start = time.perf_counter()
    for index in range(ROUNDS):
        carry, totals = compiled(carry, index)
        log.append(totals.block_until_ready())
    seconds = time.perf_counter() - start
    if c.seeds > 1:
        print(json.dumps({"seconds": seconds}))
        raise SystemExit
    fifths = [part.sum(0) for part in jnp.array_split(jnp.array(log), 5)]
    figures = {
        "seconds": seconds,
        "training_returns": [round(float(s / max(n, 1)), 1) for s, n in fifths],
    }
    if c.episodes:
        figures |= {
            "greedy": evaluate(carry[0], 0),
            "searching": evaluate(carry[0], c.depth) if c.depth else None,
        }
    print(json.dumps(figures))
