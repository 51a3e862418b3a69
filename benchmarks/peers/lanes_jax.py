"""Hand-tuned pure JAX, with the tree laid out for the vector unit. Deterministic tasks only."""

import math
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax

from peers.tasks import DISCOUNT, TIME_LIMIT, grid

CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_cpu_experimental_ynn_fusion_type": ""}
jit = partial(jax.jit, compiler_options=CPU_OPTIONS if jax.default_backend() == "cpu" else None)


def sincos(x):
    """Taylor polynomials after reduction to [-pi/2, pi/2]."""
    turns = jnp.round(x * (1 / math.pi))
    r = x - turns * 3.140625 - turns * (math.pi - 3.140625)
    sign = 1 - 2 * (turns - 2 * jnp.floor(0.5 * turns))

    def series(first):
        terms = [(-1) ** k / math.factorial(2 * k + first) for k in range(7)]
        return sign * reduce(lambda acc, c: acc * (r * r) + c, terms[::-1])

    return r * series(1), series(0)


def cartpole_step(state, action):
    x, v, angle, w = state
    sin, cos = sincos(angle)
    push = (20 * action - 10 + 0.05 * w * w * sin) * (1 / 1.1)
    spin = (9.8 * sin - cos * push) / (2 / 3 - 0.05 / 1.1 * cos * cos)
    slide = push - 0.05 / 1.1 * spin * cos
    state = x + 0.02 * v, v + 0.02 * slide, angle + 0.02 * w, w + 0.02 * spin
    return state, 1.0, (abs(state[0]) > 2.4) | (abs(state[2]) > math.pi / 15)


def acrobot_step(state, action):
    def rates(a1, a2, v1, v2):
        sin2, cos2 = sincos(a2)
        d1, d2 = 3.5 + cos2, 1.25 + 0.5 * cos2
        g2 = 4.9 * sincos(a1 + a2)[0]
        g1 = 14.7 * sincos(a1)[0] + g2 - sin2 * v2 * (0.5 * v2 + v1)
        w2 = (action - 1 + d2 / d1 * g1 - 0.5 * v1 * v1 * sin2 - g2) / (1.25 - d2 * d2 / d1)
        return v1, v2, -(d2 * w2 + g1) / d1, w2

    slopes = [rates(*state)]
    for h in (0.1, 0.1, 0.2):
        slopes.append(rates(*(s + h * k for s, k in zip(state, slopes[-1]))))
    a1, a2, v1, v2 = (
        s + 0.2 / 6 * (a + 2 * b + 2 * c + d) for s, a, b, c, d in zip(state, *slopes)
    )
    turn = 2 * math.pi
    a1, a2 = (a - turn * jnp.round(a * (1 / turn)) for a in (a1, a2))
    done = -sincos(a1)[1] - sincos(a1 + a2)[1] > 1
    state = a1, a2, jnp.clip(v1, -2 * turn, 2 * turn), jnp.clip(v2, -4.5 * turn, 4.5 * turn)
    return state, done - 1.0, done


def acrobot_observe(state):
    return (*sincos(state[0])[::-1], *sincos(state[1])[::-1], *state[2:])


ENVS = {
    "CartPole-v1": (cartpole_step, lambda state: state, 0.05),
    "Acrobot-v1": (acrobot_step, acrobot_observe, 0.1),
}


def max_over_rows(x, fan):
    """Unlike x.max(0), a strided window keeps XLA from fusing the leaves into a scalar loop."""
    while len(x) > 1:
        x = lax.reduce_window(x, -jnp.inf, lax.max, (fan, 1), (fan, 1), "VALID")
    return x[0]


def outer(vectors):
    return reduce(lambda a, b: (a[:, None] * b).reshape(-1, *b.shape[1:]), map(jnp.stack, vectors))


def make_parts(task, depth):
    """Arrays are [nodes, lanes]; weights are [A, K, 1] when shared, else [A, K, lanes]."""
    step, observe, _ = ENVS[task.env_id]
    centres, sigma = grid(task)
    actions = jnp.arange(task.num_actions, dtype=float)[:, None, None]

    def bumps(state):
        rows = zip(observe(state), centres.tolist(), sigma.tolist())
        factors = [[jnp.exp((x - c) ** 2 * (-0.5 / s**2)) for c in row] for x, row, s in rows]
        scale = lax.rsqrt(math.prod(sum(v * v for v in f) for f in factors) + 1e-30)
        return [[v * scale for v in factors[0]], *factors[1:]]

    def action_values(weights, state):
        factors = bumps(state)
        if weights.shape[1] <= 256:  # small grids: unrolled, one fused loop
            terms = list(weights.reshape(-1, weights.shape[-1]))
            for factor in factors[::-1]:
                groups = zip(*[iter(terms)] * task.bins)
                terms = [sum(t * f for t, f in zip(group, factor)) for group in groups]
            return terms
        left, right = outer(factors[: len(factors) // 2]), outer(factors[len(factors) // 2 :])
        table = weights.reshape(task.num_actions, len(left), len(right), -1)
        if table.shape[-1] == 1:
            partial_sums = jnp.einsum("aij,jnl->ainl", table[..., 0], right)
        else:
            partial_sums = jnp.einsum("aijl,jnl->ainl", table, right)
        return list((partial_sums * left).sum(1))

    def targets(weights, state, action):
        state, reward, done = step(tuple(s[None] for s in state), action)
        gain, scale = reward + jnp.zeros(done.shape), jnp.where(done, 0.0, DISCOUNT)
        for _ in range(depth - 1):
            shape = (task.num_actions, *gain.shape)
            state, reward, done = step(state, actions)
            level = state, gain + scale * reward, jnp.where(done, 0.0, scale * DISCOUNT)
            state, gain, scale = jax.tree.map(
                lambda x: jnp.broadcast_to(x, shape).reshape(-1, shape[-1]), level
            )
        leaves = gain + scale * reduce(jnp.maximum, action_values(weights, state))
        return max_over_rows(leaves, task.num_actions)

    return bumps, action_values, targets


def make_targets(task, depth, states, actions, weights):
    targets = make_parts(task, depth)[2]
    leaves = task.num_actions ** (depth - 1)
    budget = 4096 if weights.shape[1] <= 256 else 1024
    lanes = min(len(actions), max(16, 2 ** int(math.log2(budget / leaves))))

    @jit
    def batched(weights, states, actions):
        chunks = jax.tree.map(lambda x: x.reshape(-1, lanes), (states, actions))
        return lax.map(lambda chunk: targets(weights[..., None], *chunk), chunks).ravel()

    inputs = jnp.array(weights), tuple(jnp.array(states.T)), jnp.array(actions, float)
    return lambda: batched(*inputs)


def make_train(task, depth, seeds, steps):
    step, _, start = ENVS[task.env_id]
    bumps, action_values, targets = make_parts(task, depth)
    capacity, block, lanes = steps // 5, 250, jnp.arange(seeds)

    def one_step(carry, inputs):
        weights, state, age, replay = carry
        t, (explore, pick, sample, *fresh) = inputs
        values = jnp.concatenate(action_values(weights, tuple(state[:, None])))
        explore = explore < jnp.maximum(0.05, 1 - 1.9 * t / steps)
        action = jnp.where(explore, jnp.floor(pick * task.num_actions), values.argmax(0))
        replay = replay.at[t % capacity].set(jnp.concatenate([state, action[None]]))
        state, _, done = step(tuple(state), action)
        done |= age + 1 == TIME_LIMIT
        state = jnp.where(done, start * (2 * jnp.stack(fresh) - 1), jnp.stack(state))
        *root, action = replay[(sample * jnp.minimum(t + 1, capacity)).astype(int), :, lanes].T
        phi = outer(bumps(root))
        phi = (jnp.arange(task.num_actions)[:, None] == action)[:, None] * phi
        error = targets(weights, root, action) - (weights * phi).sum((0, 1))
        weights += task.learning_rate * error * phi
        return (weights, state, jnp.where(done, 0, age + 1), replay), None

    def one_block(carry, index):
        noise = jax.random.uniform(jax.random.fold_in(jax.random.key(0), index), (block, 7, seeds))
        return lax.scan(one_step, carry, (index * block + jnp.arange(block), noise))

    @jit
    def run(state):
        weights = jnp.zeros((task.num_actions, task.bins ** len(task.high), seeds))
        carry = weights, state, jnp.zeros(seeds, int), jnp.zeros((capacity, 5, seeds))
        return lax.scan(one_block, carry, jnp.arange(steps // block))[0][0]

    return lambda: run(jnp.zeros((4, seeds)))
