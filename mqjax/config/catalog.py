"""The built-in rules and feature maps, by the names that settings give them.

Each is loaded like a user's own, so a new one needs its file and a line here. It is given the
settings that its parameters are named after.
"""

RULES = {
    "q-learning": "mqjax.rules.q_learning:QLearning",
    "target-network": "mqjax.rules.rivals:TargetNetwork",
    "double-q": "mqjax.rules.double_q:DoubleQ",
    "truncated-target": "mqjax.rules.rivals:TruncatedTarget",
    "regularized-target": "mqjax.rules.rivals:RegularizedTarget",
    "coupled": "mqjax.rules.rivals:Coupled",
    "greedy-gq": "mqjax.rules.rivals:GreedyGQ",
}

FEATURES = {
    "tabular": "mqjax.features.finite:Tabular",
    "table": "mqjax.features.finite:Table",
    "gaussian": "mqjax.features.gaussian:Gaussian",
    "tile": "mqjax.features.tile:Tile",
    "fourier": "mqjax.features.fourier:Fourier",
    "polynomial": "mqjax.features.polynomial:Polynomial",
    "tuples": "mqjax.features.tuples:Tuples",
    "network": "mqjax.q.network:NetworkQ.built_in",
}
