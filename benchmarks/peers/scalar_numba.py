"""Multi Q-learning as compiled scalar loops, a thread per seed, written for speed."""

import math

import numpy as np
from numba import njit, prange

from peers.tasks import DISCOUNT, TIME_LIMIT, grid

f32 = np.float32
fast = njit(fastmath=True, error_model="numpy", inline="always")


@fast
def cartpole_step(s, action, out):
    sin, cos = math.sin(s[2]), math.cos(s[2])
    push = (f32(20 * action - 10) + f32(0.05) * s[3] * s[3] * sin) * f32(1 / 1.1)
    spin = (f32(9.8) * sin - cos * push) / (f32(2 / 3) - f32(0.05 / 1.1) * cos * cos)
    slide = push - f32(0.05 / 1.1) * spin * cos
    dt = f32(0.02)
    out[0], out[1], out[2], out[3] = (
        s[0] + dt * s[1],
        s[1] + dt * slide,
        s[2] + dt * s[3],
        s[3] + dt * spin,
    )
    return f32(1), abs(out[0]) > 2.4 or abs(out[2]) > math.pi / 15


@fast
def cartpole_observe(s, obs):
    obs[0], obs[1], obs[2], obs[3] = s[0], s[1], s[2], s[3]


@fast
def acrobot_accelerations(a1, a2, v1, v2, torque):
    sin2, cos2 = math.sin(a2), math.cos(a2)
    d1, d2 = f32(3.5) + cos2, f32(1.25) + f32(0.5) * cos2
    g2 = f32(4.9) * math.sin(a1 + a2)
    g1 = f32(14.7) * math.sin(a1) + g2 - sin2 * v2 * (f32(0.5) * v2 + v1)
    w2 = (torque + d2 / d1 * g1 - f32(0.5) * v1 * v1 * sin2 - g2) / (f32(1.25) - d2 * d2 / d1)
    return -(d2 * w2 + g1) / d1, w2


@fast
def acrobot_step(s, action, out):
    a1, a2, v1, v2, torque, h = s[0], s[1], s[2], s[3], f32(action - 1), f32(0.1)
    p1, p2 = acrobot_accelerations(a1, a2, v1, v2, torque)
    b1, b2 = v1 + h * p1, v2 + h * p2
    q1, q2 = acrobot_accelerations(a1 + h * v1, a2 + h * v2, b1, b2, torque)
    c1, c2 = v1 + h * q1, v2 + h * q2
    r1, r2 = acrobot_accelerations(a1 + h * b1, a2 + h * b2, c1, c2, torque)
    d1, d2 = v1 + (h + h) * r1, v2 + (h + h) * r2
    s1, s2 = acrobot_accelerations(a1 + (h + h) * c1, a2 + (h + h) * c2, d1, d2, torque)
    sixth, turn = f32(0.2 / 6), f32(2 * math.pi)
    a1 += sixth * (v1 + b1 + b1 + c1 + c1 + d1)
    a2 += sixth * (v2 + b2 + b2 + c2 + c2 + d2)
    out[0], out[1] = a1 - turn * np.rint(a1 / turn), a2 - turn * np.rint(a2 / turn)
    out[2] = min(max(v1 + sixth * (p1 + q1 + q1 + r1 + r1 + s1), -2 * turn), 2 * turn)
    out[3] = min(max(v2 + sixth * (p2 + q2 + q2 + r2 + r2 + s2), -4.5 * turn), 4.5 * turn)
    done = -math.cos(out[0]) - math.cos(out[0] + out[1]) > 1
    return f32(0) if done else f32(-1), done


@fast
def acrobot_observe(s, obs):
    obs[0], obs[1], obs[2], obs[3] = math.cos(s[0]), math.sin(s[0]), math.cos(s[1]), math.sin(s[1])
    obs[4], obs[5] = s[2], s[3]


ENVS = {
    "CartPole-v1": (cartpole_step, cartpole_observe, 0.05),
    "Acrobot-v1": (acrobot_step, acrobot_observe, 0.1),
}


def make_parts(task, depth):
    """Features factor into two halves, so q is left @ weights[a] @ right."""
    step, observe, _ = ENVS[task.env_id]
    centres, sigma = grid(task)
    dims, bins, actions = len(sigma), task.bins, task.num_actions
    side, nodes = bins ** (dims // 2), sum(actions**level for level in range(depth))
    discounts = (DISCOUNT ** np.arange(depth + 1)).astype(f32)

    @fast
    def scratch():
        return (np.empty(dims, f32), np.empty(bins, f32), np.empty((2, side), f32), np.empty(side, f32),
                np.empty((nodes, 4), f32), np.empty(nodes, f32), np.empty(nodes, np.int32))  # fmt: skip

    @fast
    def load_features(state, obs, bump, halves):
        observe(state, obs)
        for half in range(2):
            halves[half, 0], size = 1, 1
            for d in range(half * dims // 2, (half + 1) * dims // 2):
                norm = f32(1e-30)
                for b in range(bins):
                    z = (obs[d] - centres[d, b]) / sigma[d]
                    bump[b] = math.exp(f32(-0.5) * z * z)
                    norm += bump[b] * bump[b]
                norm = f32(1) / math.sqrt(norm)
                for i in range(size - 1, -1, -1):
                    scale = halves[half, i] * norm
                    for b in range(bins):
                        halves[half, i * bins + b] = scale * bump[b]
                size *= bins

    @fast
    def value(weights, action, halves):
        total = f32(0)
        for i in range(side):
            row = f32(0)
            for j in range(side):
                row += weights[action, i * side + j] * halves[1, j]
            total += row * halves[0, i]
        return total

    @njit(fastmath=True, error_model="numpy")
    def target(weights, root, action, work):
        obs, bump, halves, _, states, gains, levels = work
        gains[0], done = step(root, action, states[0])
        if done:
            return gains[0]
        levels[0], count, node, best = 1, 1, 0, f32(-1e30)
        while node < count:
            scale = discounts[levels[node]]
            if levels[node] == depth:
                load_features(states[node], obs, bump, halves)
                for a in range(actions):
                    best = max(best, gains[node] + scale * value(weights, a, halves))
            else:
                for a in range(actions):
                    reward, done = step(states[node], a, states[count])
                    gains[count], levels[count] = gains[node] + scale * reward, levels[node] + 1
                    if done:
                        best = max(best, gains[count])
                    else:
                        count += 1
            node += 1
        return best

    return scratch, load_features, value, target, side


def make_targets(task, depth, states, actions, weights):
    scratch, _, _, target, _ = make_parts(task, depth)

    @njit(parallel=True)
    def batched(states, actions, weights):
        out = np.empty(len(actions), f32)
        for block in prange((len(actions) + 63) // 64):
            work = scratch()
            for i in range(64 * block, min(64 * block + 64, len(actions))):
                out[i] = target(weights, states[i], actions[i], work)
        return out

    return lambda: batched(states, actions, weights)


def make_train(task, depth, seeds, steps):
    """The call returns each seed's mean episode return in each twentieth of the run."""
    step, _, start = ENVS[task.env_id]
    scratch, load_features, value, target, side = make_parts(task, depth)
    capacity, actions, rate = steps // 5, task.num_actions, f32(task.learning_rate)

    @njit(fastmath=True, error_model="numpy")
    def run(seed):
        np.random.seed(seed)
        work = scratch()
        obs, bump, halves = work[:3]
        weights = np.zeros((actions, side * side), f32)
        roots, root_actions = np.empty((capacity, 4), f32), np.empty(capacity, np.int32)
        totals, episodes = np.zeros(20), np.zeros(20)
        state, age, gain = np.random.uniform(-start, start, 4).astype(f32), 0, 0.0
        for t in range(steps):
            action = np.random.randint(actions)
            if np.random.random() >= max(0.05, 1 - 1.9 * t / steps):
                load_features(state, obs, bump, halves)
                best = f32(-1e30)
                for a in range(actions):
                    q = value(weights, a, halves)
                    if q > best:
                        best, action = q, a
            slot = t % capacity
            for d in range(4):
                roots[slot, d] = state[d]
            root_actions[slot] = action
            reward, done = step(roots[slot], action, state)
            age, gain = age + 1, gain + reward
            if done or age == TIME_LIMIT:
                totals[20 * t // steps] += gain
                episodes[20 * t // steps] += 1
                state, age, gain = np.random.uniform(-start, start, 4).astype(f32), 0, 0.0
            slot = np.random.randint(min(t + 1, capacity))
            action = root_actions[slot]
            tau = target(weights, roots[slot], action, work)
            load_features(roots[slot], obs, bump, halves)
            change = rate * (tau - value(weights, action, halves))
            for i in range(side):
                scale = change * halves[0, i]
                for j in range(side):
                    weights[action, i * side + j] += scale * halves[1, j]
        return totals / episodes

    @njit(parallel=True)
    def batched():
        out = np.empty((seeds, 20))
        for seed in prange(seeds):
            out[seed] = run(seed)
        return out

    return batched
