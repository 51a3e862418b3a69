"""q* of a finite problem, by policy iteration in float64."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mqjax._util.refusal import Refusal
from mqjax.envs import cycles

_ROUNDING = 1e-10  # relative; a cycle that pays less than this pays nothing
_NEARLY_1 = 1 - 1e-9


class Tables(NamedTuple):
    rewards: np.ndarray  # [S, A], expected
    onward: np.ndarray  # [S, A, S], the transitions that do not end the episode
    ending: np.ndarray  # [S, A], the probability of the others
    legal: np.ndarray  # [S, A]


def optimal_q(tables: Tables, discount: float) -> np.ndarray:
    """At a discount of 1, this is the limit of q* as the discount rises to 1."""
    if discount < 1:
        greedy = np.where(tables.legal, tables.rewards, -np.inf).argmax(1)
        return _improve(tables._replace(onward=discount * tables.onward), greedy)[0]
    # Rows that have passed through float32 miss 1, by enough to make a cycle gain or lose.
    totals = tables.onward.sum(-1) + tables.ending
    tables = tables._replace(onward=tables.onward / totals[..., None])
    q, policy = _best_that_ends(tables, _way_out(tables))
    staying = _worth_of_staying(tables, q)
    if not np.isfinite(staying).any():
        return q
    # Staying for ever becomes one more action, which ends the episode and pays its worth.
    can_stay = np.isfinite(staying)
    stay = np.where(can_stay, staying, 0), 0 * tables.onward[:, 0], np.ones(len(q)), can_stay
    joined = (np.concatenate([a, b[:, None]], 1) for a, b in zip(tables, stay, strict=True))
    return _best_that_ends(Tables(*joined), policy)[0][:, :-1]


def check_undiscounted(tables: Tables) -> None:
    """Refuse a problem whose q* at a discount of 1 is not that of episodes that end."""
    _nearer_the_end(tables)
    if (tables.legal & (tables.ending == 0) & (tables.rewards > 0)).any():
        _best_that_ends(tables, _way_out(tables))


def _improve(
    tables: Tables, policy: np.ndarray, barred: Callable[[np.ndarray], np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The best q and policy. `barred` names the states at which a new policy is not to be taken."""
    rewards, onward, _, legal = tables
    states = np.arange(len(policy))
    # Actions that tie up to rounding must not take turns for ever, so each change of a state's
    # action doubles the margin by which the next has to win.
    margins = np.full(len(policy), 4 * np.finfo(float).eps)
    while True:
        values = _policy_values(onward[states, policy], rewards[states, policy])
        q = np.where(legal, rewards + onward @ values, -np.inf)
        # Rounding is judged by the terms in each q: a huge one elsewhere has no part in it.
        sizes = abs(rewards) + onward @ abs(values) + 1e-16 * abs(values).max()
        size = sizes[states, policy] + sizes[states, q.argmax(1)]
        better = q.max(1) > q[states, policy] + margins * size
        margins, changed = margins * (1 + better), np.where(better, q.argmax(1), policy)
        while barred and (undone := barred(changed)).any():
            changed = np.where(undone, policy, changed)
        if (changed == policy).all():
            return q, policy
        policy = changed


def _policy_values(onward: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """One round of refinement keeps a small value accurate beside a huge one."""
    from scipy.linalg import lu_factor, lu_solve  # slow to import, and only finite problems need it

    factors = lu_factor(system := np.eye(len(rewards)) - onward)
    values = lu_solve(factors, rewards)
    return values + lu_solve(factors, rewards - system @ values)


def _best_that_ends(tables: Tables, policy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Improving a policy that ends gives another, unless it closes a cycle that pays."""
    states = np.arange(len(policy))

    def in_cycles(changed: np.ndarray) -> np.ndarray:
        taken, closed = np.eye(tables.legal.shape[1], dtype=bool)[changed], states < 0
        for members in cycles.end_components(tables.onward, taken & (tables.ending == 0))[0]:
            rewards = tables.rewards[members, changed[members]]
            shares = cycles.shares_of_time(tables.onward[members, changed[members]][:, members])
            if (gain := shares @ rewards) > _ROUNDING * (shares @ abs(rewards)):
                state = members[rewards.argmax()]
                raise Refusal(
                    f"discount=1.0 makes q* infinite: action {changed[state]} in state {state} is "
                    f"on a cycle that never ends and pays {gain:.4g} a step. Use a discount below "
                    "1, such as 0.99, or let that cycle end or pay at most 0."
                )
            closed[members] = True  # a tie, which rounding made look like a gain
        return closed

    return _improve(tables, policy, in_cycles)


def _nearer_the_end(tables: Tables) -> np.ndarray:
    """For each state, an action that may start a shortest path to the end of the episode."""
    actions = cycles.ways_out(tables.onward, tables.ending, tables.legal)
    if (actions < 0).any():
        raise Refusal(
            f"discount=1.0 is for episodes that end, but state {actions.argmin()} cannot reach a "
            "terminal state. Use a discount below 1, such as 0.99, or mark as terminal the states "
            "where an episode ends."
        )
    return actions


def _way_out(tables: Tables) -> np.ndarray:
    """A policy that ends, and soon: the equations of one that takes ages are nearly singular."""
    slow = _nearer_the_end(tables)
    timed = tables._replace(rewards=-np.ones(tables.legal.shape), onward=_NEARLY_1 * tables.onward)
    quick = _improve(timed, slow)[1]
    taken = np.eye(tables.legal.shape[1], dtype=bool)[quick]
    return np.where(cycles.ways_out(tables.onward, tables.ending, taken) < 0, slow, quick)


def _worth_of_staying(tables: Tables, q: np.ndarray) -> np.ndarray:
    """The return of never ending, where that beats q, the best of ending; elsewhere −inf.

    Only a cycle of greedy actions loses nothing. Its rewards add up to v(start) − v(now), so it
    is worth v less the mean of v along it: 0, if all its rewards are.
    """
    values, worth = q.max(1), np.full(len(q), -np.inf)
    slack = _ROUNDING * (abs(tables.rewards) + tables.onward @ abs(values))
    greedy = (q >= values[:, None] - slack) & (tables.ending == 0)
    components, inside = cycles.end_components(tables.onward, greedy)
    for members in components:
        if values[members].min() < 0:
            onward = tables.onward[members][..., members]
            if (least := cycles.least_mean(onward, inside[members], values[members])) < 0:
                worth[members] = values[members] - least
    return worth
