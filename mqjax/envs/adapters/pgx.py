"""pgx's single-player games."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax.envs.adapters.traced import Functions, Traced, Translation, example_key, layers
from mqjax.envs.base import Observation, State, Transition

# pgx sets no limit but Freeway's, which it reports as a termination.
_TIME_LIMITS = {"2048": 20_000, "minatar-freeway": 2501}
_USUAL_LIMIT = 10_000
# Their only draw is whether an action sticks.
_ONLY_STICKY = "minatar-breakout", "minatar-space_invaders"
# No step of pgx's own games needs these of the state before, so a state holds None for them.
_DROPPED = "current_player", "observation", "rewards", "terminated", "_step_count"


class Pgx(Traced):
    """A single-player pgx game.

    Args:
        env: the instance, as from `pgx.make`.
        time_limit: by default 20,000 for 2048, 2,501 for Freeway and otherwise 10,000.
    """

    def __init__(self, env: Any, *, time_limit: int | None = None) -> None:
        import pgx

        checks.instance("env", env, pgx.Env, 'Pgx(pgx.make("2048")), say')
        if env.num_players != 1:
            raise Refusal(
                f"env={type(env).__name__} has {env.num_players} players, and Q-learning has one. "
                "Use 2048 or a MinAtar game."
            )
        if hasattr(env, "sticky_action_prob"):
            checks.scalar("sticky_action_prob", env.sticky_action_prob, "[0, 1]", "pgx uses 0.1.")
        if time_limit is None:
            time_limit = _TIME_LIMITS.get(env.id, _USUAL_LIMIT)
        never_sticks = _is_builtin(env) and env.id in _ONLY_STICKY and env.sticky_action_prob == 0
        super().__init__(
            Translation(_translate, env), _count_actions(env), time_limit, wastes_draws=never_sticks
        )


def _is_builtin(env: Any) -> bool:
    """Nothing is assumed of a subclass, which may read any field and mask any action."""
    return type(env).__module__.startswith("pgx.")


def _count_actions(env: Any) -> int:
    """`env.num_actions` would compile and run a reset."""
    with jax.enable_x64(False):
        return len(jax.eval_shape(env.init, example_key()).legal_action_mask)


def _translate(env: Any) -> Functions:
    first = jax.eval_shape(env.init, example_key())
    game = env.id if _is_builtin(env) else ""
    has_masks = not game.startswith("minatar")
    blank = vars(type(first)()) if game else {}
    constants = {name: blank[name] for name in _DROPPED if name in blank}
    constants["truncated"] = np.False_  # or pgx would stop stepping at a game's own limit
    if hasattr(first, "_terminate_timer"):  # Freeway's clock stands still, in a subclass too
        constants["_terminate_timer"] = np.int32(_TIME_LIMITS["minatar-freeway"])
    if not has_masks:
        constants["legal_action_mask"] = jnp.ones(first.legal_action_mask.shape, bool)

    def small(state: State) -> State:
        # pgx calls every action legal once a game has ended.
        legal = state.legal_action_mask & ~state.terminated
        return state.replace(**{"legal_action_mask": legal, **dict.fromkeys(constants)})

    def step(key: PRNGKeyArray, state: State, action: Array) -> Transition:
        if game == "minatar-space_invaders":
            state = _with_an_alien(state)
        after = env.step(state.replace(**constants), action, key)
        return small(after), after.rewards, after.terminated

    def board(state: State) -> Array:
        return state._board.reshape(4, 4)

    def observe(state: State) -> Observation:
        if game == "2048":  # pgx sets the cells one by one, in a loop
            return board(state)[..., None] == jnp.arange(first.observation.shape[-1])
        return env.observe(state.replace(**constants)) if game else state.observation

    def picture(state: State) -> Array:
        return board(state) if game == "2048" else layers(observe(state))

    return Functions(
        lambda key: small(env.init(key)),
        step,
        observe,
        (lambda state: state.legal_action_mask) if has_masks else None,
        picture if first.observation.ndim == 3 else None,
    )


def _with_an_alien(state: State) -> State:
    """pgx searches for one without end. Play always leaves one, but a blank state has none."""
    aliens = state._alien_map
    return state.replace(_alien_map=aliens | ~aliens.any())
