"""What Jumanji's interface does not tell about each of its tasks, by the name of its class."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from mqjax.envs.adapters.traced import layers
from mqjax.envs.base import Observation, State

ADVICE = "Use a single-agent task that mq.envs.ids() lists, such as jumanji/Snake-v1."
_AGENTS = "has several agents, and Q-learning has one"
REFUSED = {
    "Cleaner": _AGENTS,
    "Connector": _AGENTS,
    "JobShop": "picks a job for every machine at once, which makes 21¹⁰ joint actions",
    "LevelBasedForaging": _AGENTS,
    "MMST": _AGENTS,
    "MultiCVRP": _AGENTS,
    "RobotWarehouse": _AGENTS,
    "SearchAndRescue": "has several agents with continuous actions",
    "Sokoban": "downloads its levels",
}


class Facts(NamedTuple):
    # From the environment, a state and the observation's class. Without it, states store one.
    observe: Callable[[Any, State, Any], Observation] | None = None
    # The most steps of an episode, for a task that has no time limit of its own.
    longest: Callable[[Any], int | None] = lambda env: None
    picture: Callable[[Observation], Array] | None = None


def facts(env: Any) -> Facts:
    """Those of the task that `env` is, or derives from."""
    kinds = (kind for kind in type(env).__mro__ if kind.__module__.startswith("jumanji."))
    return _FACTS.get(next(kinds).__name__, Facts())


def _to_observation(env: Any, state: State, kind: Any) -> Observation:
    return env._state_to_observation(state)


def _from_state(env: Any, state: State, kind: Any) -> Observation:
    return env._observation_from_state(state)


def _same_fields(env: Any, state: State, kind: Any) -> Observation:
    return kind(*(getattr(state, name) for name in kind._fields))


def _bin_pack(env: Any, state: State, kind: Any) -> Observation:
    mask = state.action_mask  # reading it is cheaper than testing every item in every space
    return env._make_observation_and_extras(state)[1]._replace(action_mask=mask)


def _sliding_tiles(env: Any, state: State, kind: Any) -> Observation:
    mask = env._get_valid_actions(state.empty_tile_position)
    return kind(state.puzzle, state.empty_tile_position, mask, state.step_count)


def _tetris(env: Any, state: State, kind: Any) -> Observation:
    grid = jnp.minimum(state.grid_padded[: env.num_rows, : env.num_cols], 1)
    return kind(grid, state.new_tetromino, state.action_mask, jnp.int32(0))  # Jumanji's is always 0


def _maze_picture(seen: Observation) -> Array:
    target = seen.walls.astype(int).at[tuple(seen.target_position)].set(2)
    return target.at[tuple(seen.agent_position)].set(3)


_FACTS = {
    "BinPack": Facts(_bin_pack, lambda env: env.generator.max_num_items),
    "CVRP": Facts(_to_observation, lambda env: 2 * env.num_nodes),
    "FlatPack": Facts(_from_state, lambda env: env.num_blocks, lambda seen: seen.grid),
    "Game2048": Facts(_same_fields, lambda env: 20_000, lambda seen: seen.board),
    "GraphColoring": Facts(_same_fields, lambda env: env.num_nodes),
    "Knapsack": Facts(_to_observation, lambda env: env.num_items),
    "Maze": Facts(_from_state, picture=_maze_picture),
    "Minesweeper": Facts(
        _to_observation, lambda env: env.num_rows * env.num_cols, lambda seen: seen.board
    ),
    "PacMan": Facts(_from_state),
    "RubiksCube": Facts(_to_observation),
    "SlidingTilePuzzle": Facts(_sliding_tiles, picture=lambda seen: seen.puzzle),
    "Snake": Facts(_to_observation, picture=lambda seen: layers(seen.grid[..., :4])),
    "Sudoku": Facts(_same_fields, lambda env: 81, lambda seen: seen.board + 1),
    "TSP": Facts(_to_observation, lambda env: env.num_cities),
    "Tetris": Facts(_tetris, picture=lambda seen: seen.grid),
}
