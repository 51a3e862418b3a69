"""Q-learning, plain and regularized."""

from mqjax.rules.base import Batch, Proposal, Rule, Weights
from mqjax.rules.schedules import Step


class QLearning(Rule):
    """w ← w + α (δ φ − η w), with δ = τ_n − q(s, a).

    With η > 0 this is Regularized Q-learning (Lim and Lee, arXiv:2202.05404).
    """

    def propose(self, weights: Weights, second: None, batch: Batch, step: Step) -> Proposal:
        return Proposal(batch.target(weights) - batch.value(weights))
