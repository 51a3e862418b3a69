"""Where the episodes of a finite problem can end, and where they can go on for ever.

`onward` [S, A, S] holds the transitions that do not end an episode, and `allowed` [S, A] the
pairs that may be used. SciPy is slow to import, and only a discount of 1 needs it here.
"""

import numpy as np


def ways_out(onward: np.ndarray, ending: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Each state's likeliest first action on a shortest path to the end, or −1 if it has none."""
    actions, chances = np.full(len(onward), -1), ending * allowed
    while (found := (actions < 0) & chances.any(1)).any():
        actions[found] = chances[found].argmax(1)
        chances = onward[..., found].sum(-1) * allowed
    return actions


def end_components(onward: np.ndarray, allowed: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The largest sets of states that can be toured for ever, and the pairs that stay in them.

    No allowed pair may be able to end the episode.
    """
    from scipy.sparse import csgraph, csr_array

    inside, (states, actions) = allowed.copy(), np.nonzero(allowed)
    pairs, after = np.nonzero(onward[states, actions])
    states, actions = states[pairs], actions[pairs]
    while True:
        used = inside[states, actions]
        graph = csr_array((np.ones(used.sum()), (states[used], after[used])), (len(onward),) * 2)
        labels = csgraph.connected_components(graph, connection="strong")[1]
        if not (leaves := used & (labels[states] != labels[after])).any():
            return [np.flatnonzero(labels == x) for x in np.unique(labels[inside.any(1)])], inside
        inside[states[leaves], actions[leaves]] = False


def shares_of_time(chain: np.ndarray) -> np.ndarray:
    """The stationary distribution of an irreducible chain."""
    balance = chain.T - np.eye(len(chain))
    balance[0] = 1
    return np.linalg.solve(balance, np.eye(len(chain))[0])


def least_mean(onward: np.ndarray, allowed: np.ndarray, values: np.ndarray) -> float:
    """The least long-run mean of `values` over the ways to tour one end component."""
    from scipy.optimize import linprog

    if np.ptp(values) <= 1e-12 * (unit := abs(values).max()):
        return float(values.min())
    states = np.nonzero(allowed)[0]
    balance = (onward[allowed] - np.eye(len(values))[states]).T
    balance[0] = 1
    shares = linprog(values[states] / unit, A_eq=balance, b_eq=np.eye(len(values))[0]).x
    return float(shares @ values[states])
