"""What holds for any settings, on sweeps that are drawn at random from fixed seeds."""

import itertools

import equinox as eqx
import numpy as np
import pytest

import mqjax as mq
from mqjax.config.catalog import RULES


class Huber(mq.rules.Rule):
    """A rule of the user's, whose `clip` is a Python number and so is compiled in."""

    clip: float = 1.0

    def propose(self, weights, second, batch, step):
        errors = batch.target(weights) - batch.value(weights)
        return mq.rules.Proposal(errors.clip(-self.clip, self.clip))


AXES = {
    "rule": [*RULES, f"{__name__}:Huber"],
    "source": ["distribution", "buffer", "replay"],
    "depth": [1, 2],
    "breadth": [1, 2],
    "beam": [1, 2],
    "estimator": ["mean", "double"],
    "model": ["simulator", "learned"],
    "eta": [0, 0.1, 0.3],
    "learning_rate": [0.03, 0.1],
    "second_rate": [0.01, 0.05],
    "target_period": [3, 7],
    "clip": [0.05, 10],
    "inner_radius": [0.1, 1],
    "outer_radius": [2, 3],
    "schedule": ["constant", "decaying"],
    "decay_steps": [5, 50],
    "optimizer": ["sgd", "adam"],
    "discount": [0.5, 0.9],
    "steps": [40, 50],
    "batch_size": [1, 3],
    "initial_weights": [0, 1],
    "buffer_size": [5, 20],
    "epsilon_start": [0.5, 1],
    "epsilon_end": [0, 0.3],
    "epsilon_fraction": [0, 0.5],
    "block": [2, 5],
    "time_limit": [3, 9],
    "env_params": [{"states": 4, "actions": 3, "seed": seed} for seed in (0, 1)],
}
NUMBERS = [
    "eta",
    "learning_rate",
    "second_rate",
    "target_period",
    "clip",
    "decay_steps",
    "discount",
]
NUMBERS += ["epsilon_start", "epsilon_end", "epsilon_fraction"]
FIXED = {"problem": "random", "log_points": 2, "seeds": 2}


def drawn(seed):
    """Every setting at one of its values, and a generator for further choices."""
    rng = np.random.default_rng(seed)
    settings = {name: values[rng.integers(len(values))] for name, values in AXES.items()}
    return FIXED | settings | {"rule": AXES["rule"][seed % len(AXES["rule"])]}, rng


def config_id(settings):
    (only,) = mq.plan(settings).grid.configs
    return only


@pytest.mark.parametrize("seed", range(len(AXES["rule"])))
@pytest.mark.slow_after(2)
def test_a_config_swept_among_others_equals_the_same_config_alone(seed):
    """The others differ in each of the numbers that may share its compilation."""
    settings, rng = drawn(seed)
    others = [{name: value} for name in NUMBERS for value in AXES[name]]
    variants = [others[index] for index in rng.permutation(len(others))]
    swept = mq.sweep(settings | {"variants": variants})
    assert swept["config_id"].nunique() > 2
    for variant in variants[-2:]:
        alone = mq.sweep(settings | variant)
        among = swept[swept["config_id"] == alone["config_id"][0]]
        for column in "q_error", "q_bias", "weight_norm":
            np.testing.assert_allclose(among[column], alone[column], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("seed", range(len(AXES["rule"])))
@pytest.mark.slow_after(2)
def test_configs_that_share_an_id_are_the_same_experiment(seed):
    """So two that train differently have different ids."""
    settings, _ = drawn(seed)
    pairs = [
        (settings | {name: first}, settings | {name: second})
        for name, values in AXES.items()
        for first, second in itertools.pairwise(values)
    ]
    sharing = [pair for pair in pairs if config_id(pair[0]) == config_id(pair[1])]
    assert 0 < len(sharing) < len(pairs) / 2
    for first, second in sharing:
        assert eqx.tree_equal(mq.experiment(first), mq.experiment(second)), (first, second)
