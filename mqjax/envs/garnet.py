"""Random finite problems."""

import numpy as np

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax.envs.finite import FiniteMDP

# Half a GiB of float64. Building the MDP takes a few copies.
_MOST_ENTRIES = 2**26


def random_mdp(states: int = 20, actions: int = 4, successors: int = 3, seed: int = 0) -> FiniteMDP:
    """A Garnet problem: each pair leads to `successors` distinct states, chosen uniformly.

    Their probabilities are uniform on the simplex, and each pair's reward is uniform in [0, 1).
    No state is terminal.
    """
    states = checks.count("states", states, "Use a number such as 20.")
    actions = checks.count("actions", actions, "Use a number such as 4.")
    successors = checks.count("successors", successors, "Use 1 for a deterministic problem.")
    rng = np.random.default_rng(checks.count("seed", seed, "Use a seed such as 0.", least=0))
    if successors > states:
        raise Refusal(f"successors={successors} is more than states={states}. Use fewer.")
    entries = states * actions * states
    if entries > _MOST_ENTRIES:
        raise Refusal(
            f"states={states} and actions={actions} need a table of {entries:,} probabilities, "
            f"past the limit of {_MOST_ENTRIES:,}. Use fewer states or actions."
        )
    chosen = rng.random((states, actions, states)).argpartition(successors - 1)[..., :successors]
    transitions = np.zeros((states, actions, states))
    chances = rng.dirichlet(np.ones(successors), (states, actions))
    # Sorted, since the order within a partition differs between processors.
    np.put_along_axis(transitions, np.sort(chosen), chances, 2)
    return FiniteMDP(transitions, rng.random((states, actions)))
