"""Slow, literal versions of the mathematics, which share no code with mqjax."""

import itertools
import json
import os
from pathlib import Path

import gymnasium
import numpy as np

EVERYTHING = os.getenv("MQJAX_TEST_ALL") == "1"  # whether to run the slowest cases too
REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


class Gymnasium:
    """gymnasium's own environment, used as a simulator that can be set to any state."""

    def __init__(self, name):
        self.env = gymnasium.make(name).unwrapped
        self.num_actions = self.env.action_space.n

    def step(self, state, action):

        self.env.state, self.env.steps_beyond_terminated = np.array(state, np.float64), None
        observation, reward, terminated, _, _ = self.env.step(int(action))
        return np.array(self.env.state), observation, reward, terminated

    def target(self, q, state, action, depth, discount):
        state, observation, reward, terminated = self.step(state, action)
        if terminated:
            return reward
        if depth == 1:
            return reward + discount * q(observation).max()
        children = (self.target(q, state, a, depth - 1, discount) for a in range(self.num_actions))
        return reward + discount * max(children)


def gaussian_features(low, high, bins, width):
    """The function from an observation to φ, by one distance per centre."""
    cell = (np.array(high) - np.array(low)) / bins
    counts = np.broadcast_to(bins, cell.shape)
    centres = low + (np.array(list(itertools.product(*map(range, counts)))) + 0.5) * cell

    def features(observation):
        logits = -0.5 * (((observation - centres) / (width * cell)) ** 2).sum(1)
        phi = np.exp(logits - logits.max())
        return phi / np.linalg.norm(phi)

    return features


def bellman(transitions, rewards, terminal, discount, q, depth):
    """H applied `depth` times to q."""
    for _ in range(depth):
        q = rewards + discount * transitions @ np.where(terminal, 0, q.max(1))
    return q


def random_mdp(rng, states, actions):
    """Sparse transitions, rewards, and a last state that is terminal."""
    weights = rng.random((states, actions, states)) * (rng.random((states, actions, states)) < 0.5)
    weights[..., 0] += 0.05
    terminal = np.arange(states) == states - 1
    return weights / weights.sum(-1, keepdims=True), rng.normal(size=(states, actions)), terminal
