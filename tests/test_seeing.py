"""A drawn tree is the one that was valued, and a drawn episode the one that was played."""

import itertools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image

import mqjax as mq
from mqjax._util.refusal import Refusal
from mqjax.envs.greedy_play import Rollout
from mqjax.lookahead.policy import checked_policy
from mqjax.lookahead.whole_tree import whole_tree
from mqjax.plots import grids

KEY, DISCOUNT, STATES, ACTIONS = jax.random.key(3), 0.9, 6, 3
RNG = np.random.default_rng(0)
TABLE, REWARDS = RNG.normal(size=(2, STATES, ACTIONS))
MOVES = RNG.dirichlet(np.ones(STATES), (STATES, ACTIONS))
LEGAL = np.arange(ACTIONS) != np.arange(STATES)[:, None]
ENDS = np.arange(STATES) == STATES - 1
MASKED = mq.envs.FiniteMDP(transitions=MOVES, rewards=REWARDS, terminal=ENDS, legal=LEGAL)
CERTAIN = mq.envs.FiniteMDP(transitions=np.eye(STATES)[MOVES.argmax(-1)], rewards=REWARDS)
PLAIN = {"depth": 2, "breadth": 1, "beam": None, "estimator": "mean", "sampling": "independent"}


def q(state):
    return jnp.asarray(TABLE)[state]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def words(figure):
    return [text.get_text() for text in figure.findobj(plt.Text) if text.get_text()]


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (MASKED, {"breadth": 2}),
        slow(MASKED, {"breadth": 2, "estimator": "double", "sampling": "common"}),
        slow(MASKED, {"depth": 3, "breadth": 2, "estimator": "double"}),
        slow(MASKED, {"depth": 3, "breadth": 2, "sampling": "common"}),
        slow(MASKED, {"depth": 3, "breadth": 3, "sampling": "stratified"}),
        slow(MASKED, {"depth": 3, "breadth": 2, "beam": 2}),
        slow(MASKED, {"depth": 1, "breadth": 2}),
        slow(CERTAIN, {"depth": 4, "breadth": 2}),
    ],
)
def test_the_tree_is_the_one_that_was_valued(env, options):
    options = PLAIN | options | {"discount": DISCOUNT}
    legal, ends = (LEGAL, ENDS) if env is MASKED else (np.ones_like(LEGAL), np.zeros_like(ENDS))
    for state, key in enumerate(jax.random.split(KEY, 4)):
        root = whole_tree(key, checked_policy(env, q, **options), state)
        values = mq.action_values(key, env, q, state, **options)
        np.testing.assert_allclose([b.value for b in root.branches], values, atol=1e-6)
        assert root.branches[mq.act(key, env, q, state, **options)].is_best

        for node in root.nodes():
            at = int(node.state)
            assert node.ended == ends[at] and not (node.ended and node.branches)
            if node.q is not None:
                np.testing.assert_allclose(node.q, np.where(legal[at], TABLE[at], -np.inf), 1e-6)
                assert node.value == node.q.max()
            elif not node.ended:
                (best,) = (branch for branch in node.branches if branch.is_best)
                assert node.value == pytest.approx(best.value, abs=1e-5)
            for branch in node.branches:
                assert bool(branch.outcomes) == legal[at, branch.action]
                sets = (branch.outcomes, branch.value), (branch.choosing, branch.choosing_value)
                for draws, value in (pair for pair in sets if pair[0]):
                    assert len(draws) == (options["breadth"] if env is MASKED else 1)
                    assert [x.reward for x in draws] == pytest.approx(
                        [REWARDS[at, branch.action]] * len(draws)
                    )
                    mean = np.mean([x.reward + DISCOUNT * x.value for x in draws])
                    assert value == pytest.approx(mean, abs=1e-5)


@pytest.mark.parametrize("size", [None, slow((5, 4))])
def test_a_drawing_shows_the_values_and_no_text_overlaps(size):
    options, names = {"depth": 2, "breadth": 2, "discount": DISCOUNT}, ["$a^$", "stay", "go"]
    given = size and plt.subplots(figsize=size, dpi=200)[1]
    ax = mq.plots.tree(KEY, MASKED, q, 1, actions=names, ax=given, **options)
    ax.figure.canvas.draw()
    shown, value = words(ax.figure), mq.action_values(KEY, MASKED, q, 1, **options)[2]
    assert f"go: {value:.3g}".replace("-", "−") in shown
    assert {"stay: illegal", "state 5: ends"} <= set(shown) and given in (None, ax)
    boxes = [text.get_window_extent() for text in ax.texts]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


@pytest.mark.slow
def test_a_discount_of_zero_leaves_the_rewards():
    ax = mq.plots.tree(
        KEY, CERTAIN, q, 0, depth=2, discount=0, label=lambda s: f"$s{s}", decimals=1
    )
    assert rf"\$s0: {round(REWARDS[0].max(), 1):g}" in words(ax.figure)


@pytest.mark.slow
def test_grids_are_pictures_in_a_tree():
    env = mq.envs.make("Catch-bsuite")
    ax = mq.plots.tree(KEY, env, lambda _: jnp.zeros(3), env.reset(KEY), depth=2, discount=1)
    assert len(ax.images) == 1 + 3 + 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 8}, "6,561 leaves, and the limit for a drawing is 150"),
        slow({"depth": 5}, "243 leaves, and the limit for a drawing is 150"),
        ({"depth": 0}, "depth=0"),
        ({"depth": 4, "beam": 2}, "beam=2 cannot be drawn"),
        ({"depth": 1, "actions": ["one"]}, "is not 3 names"),
        ({"depth": 1, "label": "abc"}, "label='abc'"),
    ],
)
def test_trees_that_cannot_be_drawn(options, message):
    with pytest.raises(Refusal, match=message):
        mq.plots.tree(KEY, CERTAIN, q, 0, discount=DISCOUNT, **options)
    assert not plt.get_fignums()


def episode_of(observations, length):
    limit = len(jax.tree.leaves(observations)[0]) - 1
    played = np.arange(limit) < length
    actions = np.where(played, np.arange(limit) % 2, -1)
    return Rollout(np.arange(limit + 1), observations, actions, 2.0 * played, length, True)


def frames(animation, path):
    animation.save(path / "x.gif", writer="pillow")
    with Image.open(path / "x.gif") as gif:
        return gif.n_frames


@pytest.mark.parametrize(
    "observations",
    [
        RNG.random((6, 10, 10, 4)) < 0.1,
        slow({"board": RNG.integers(5, size=(6, 4, 4)), "mask": np.ones((6, 40), bool)}),
        slow(RNG.integers(256, size=(6, 8, 12, 3), dtype=np.uint8)),
        slow(RNG.normal(size=(6, 10, 5))),
    ],
)
def test_a_grid_is_animated_up_to_its_end(observations, tmp_path):
    animation = mq.plots.episode(episode_of(observations, 3), actions=["$a^$", "b"])
    assert words(plt.gcf()).count("step 0 of 3, return 0\naction \\$a^\\$") == 1
    assert frames(animation, tmp_path) == 4
    assert "step 3 of 3, return 6\nterminated" in words(plt.gcf())


def test_a_long_episode_renders_only_the_frames_shown(tmp_path):
    asked = []

    def render(state):
        asked.append(state)
        return np.eye(3)[None] * np.ones((2, 1, 1))

    rollout = episode_of(np.zeros(10_001), 10_000)
    assert frames(mq.plots.episode(rollout, render=render, max_frames=3), tmp_path) == 3
    assert asked == [0, 5000, 10_000]
    assert (plt.gca().images[0].get_array() == 255 * np.eye(3)).all()


def test_2048_shows_its_tiles():
    powers = np.arange(16).reshape(1, 4, 4)
    numbers = grids.pictures(np.eye(31, dtype=bool)[powers]).numbers
    assert numbers.ravel().tolist() == [0, *(2 ** np.arange(1, 16))]


@pytest.mark.slow
def test_a_q_of_nan_has_no_best_action():
    ax = mq.plots.tree(KEY, CERTAIN, lambda s: q(s) * np.nan, 0, depth=2, discount=DISCOUNT)
    assert "state 0: nan" in words(ax.figure)
    assert {text.get_weight() for text in ax.texts} == {"normal"}


def test_curves_are_the_episode():
    rollout = mq.rollout(KEY, MASKED, q, time_limit=30)
    length, figure = int(rollout.length), mq.plots.episode(rollout, labels=["where"])
    seen, actions, rewards = (ax.lines[0].get_ydata() for ax in figure.axes)
    np.testing.assert_array_equal(seen, rollout.observations[: length + 1])
    np.testing.assert_array_equal(actions, rollout.actions[:length])
    np.testing.assert_array_equal(rewards, rollout.rewards[:length])
    assert figure.axes[0].get_ylabel() == "where"


@pytest.mark.slow
def test_a_long_vector_is_one_heat_map():
    figure = mq.plots.episode(episode_of(RNG.normal(size=(9, 50)), 5))
    assert figure.axes[0].images[0].get_array().shape == (50, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rollout": [1]}, "what mq.rollout returns"),
        ({"actions": ["a"]}, "no name for action 1"),
        ({"labels": ["a"]}, "not a list of 2 names"),
        ({"render": lambda state: np.zeros(3)}, r"shape \(3,\)"),
        ({"render": "rgb"}, "render='rgb'"),
        ({"fps": 0}, "fps=0"),
        ({"max_frames": 1}, "max_frames=1"),
    ],
)
def test_episodes_that_cannot_be_drawn(options, message):
    with pytest.raises(Refusal, match=message):
        mq.plots.episode(**{"rollout": episode_of(np.zeros((5, 2)), 3)} | options)
