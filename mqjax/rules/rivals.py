"""Five other cures for divergence, each with a second weight vector.

docs/rules.md says how far each has been checked against its paper.
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp

from mqjax._util import checks, trees
from mqjax._util.refusal import Refusal
from mqjax.rules.base import Batch, Proposal, Rule, RuleState, Weights
from mqjax.rules.schedules import Rate, Step, checked_period, checked_rate, rate_at


class TargetNetwork(Rule):
    """As in DQN, the target uses a copy u of w, taken every `target_period` steps.

    Given a `clip`, leaves keep q within ±clip.
    """

    target_period: Any = eqx.field(kw_only=True, default=100)
    clip: Any = eqx.field(kw_only=True, default=None)

    takes_eta: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.target_period = checked_period(self.target_period)
        if self.clip is not None:
            self.clip = checks.scalar("clip", self.clip, "(0, inf)", "Use max |r| / (1 − γ).")

    def second_weights(self, weights: Weights) -> Weights:
        return weights

    def propose(self, weights: Weights, second: Weights, batch: Batch, step: Step) -> Proposal:
        copy = trees.where(step % self.target_period == 0, weights, second)
        return Proposal(batch.target(copy, self.clip) - batch.value(weights), copy)


class TruncatedTarget(TargetNetwork):
    """Algorithm 1 of Chen, Clarke and Maguluri, arXiv:2203.02628.

    For `target_period` steps, w is fitted to targets from u, truncated to ±clip. Then u takes its
    value, and w and its step size start again. The estimate is the truncated q of u, so u is what
    the run acts on, measures and returns, and w is the rule's second weights.
    """

    target_period: Any = eqx.field(kw_only=True)
    clip: Any = eqx.field(kw_only=True)

    needs_linear: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.scalar("clip", self.clip, "(0, inf)", "Truncation needs max |r| / (1 − γ).")

    @classmethod
    def derived_defaults(cls, settings: dict[str, Any], env: Any) -> dict[str, Any]:
        if (reward := getattr(env, "largest_reward", None)) is None and settings["clip"] is None:
            raise Refusal(
                f"rule={settings['rule']!r} needs clip, since the rewards of "
                f"{settings['problem']} are not known. Use max |r| / (1 − γ)."
            )
        if settings["discount"] == 1:
            if None in (settings["clip"], settings["target_period"]):
                raise Refusal(
                    f"rule={settings['rule']!r} has no default clip and target_period at "
                    "discount=1. Give both: the largest return, and the steps of one fit."
                )
            return {}
        horizon = 1 / (1 - settings["discount"])
        return {
            "clip": (reward or 1) * horizon,  # without rewards, 0 would give the answer away
            # Five horizons of copies leave under 1% of the initial error, and each gets a long fit.
            "target_period": max(round(settings["steps"] * (1 - settings["discount"]) / 5), 1),
        }

    @property
    def bound(self) -> Any:
        return self.clip

    def propose(self, weights: Weights, second: Weights, batch: Batch, step: Step) -> Proposal:
        return Proposal(batch.target(second, self.clip) - batch.value(weights))

    def update(
        self, weights: Weights, state: RuleState, batch: Batch, step: Step
    ) -> tuple[Weights, RuleState]:
        age = step % self.target_period
        fitted, state = super().update(state.second, state._replace(second=weights), batch, age)
        is_due = age + 1 == self.target_period
        return jnp.where(is_due, fitted, weights), state._replace(
            second=jnp.where(is_due, 0, fitted)
        )


class _TwoSpeeds(Rule):
    """A rule whose second weights have a step size β of their own."""

    second_rate: Rate = eqx.field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.second_rate = checked_rate("second_rate", self.second_rate)

    @property
    def second_step(self) -> Rate:
        return self.second_rate

    def second_weights(self, weights: Weights) -> Weights:
        return weights


class RegularizedTarget(_TwoSpeeds):
    """The target uses u ← B₁(u + β (B₂(w) − u)), with β ≪ α, while w decays by η.

    B₁ and B₂ shrink a vector onto balls of `outer_radius` and `inner_radius`, if those are given.
    Zhang, Yao and Whiteson, arXiv:2101.08862. Their rule needs η > 0, and the default is the one
    at which Lim and Lee run it. At η = 0 this is a plain moving average, which can diverge.
    """

    eta: Any = 2.0
    inner_radius: Any = eqx.field(kw_only=True, default=None)
    outer_radius: Any = eqx.field(kw_only=True, default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "inner_radius", "outer_radius":
            if (radius := getattr(self, name)) is not None:
                setattr(self, name, checks.scalar(name, radius, "(0, inf)", "Or leave it out."))
        radii = inner, outer = self.inner_radius, self.outer_radius
        if not (inner is None or outer is None or checks.is_traced(radii) or outer > inner):
            raise Refusal(
                f"outer_radius={outer} is not above inner_radius={inner}, as the rule's "
                "convergence needs. Use a larger outer radius."
            )

    def propose(self, weights: Weights, second: Weights, batch: Batch, step: Step) -> Proposal:
        beta = rate_at(self.second_rate, step, weights)
        change = trees.times(beta, trees.minus(_within(weights, self.inner_radius), second))
        if self.outer_radius is not None:
            followed = trees.plus(second, change)
            change = trees.plus(change, trees.minus(_within(followed, self.outer_radius), followed))
        return Proposal(batch.target(second) - batch.value(weights), second, second_change=change)


class Coupled(_TwoSpeeds):
    """The target uses u ← u + β (φ (φ · w) − u), with β ≪ α. It needs |φ| ≤ 1.

    Carvalho, Melo and Santos, NeurIPS 2020.
    """

    needs_linear: ClassVar[bool] = True
    takes_eta: ClassVar[bool] = False

    def propose(self, weights: Weights, second: Weights, batch: Batch, step: Step) -> Proposal:
        beta, value = rate_at(self.second_rate, step, weights), batch.value(weights)
        change = batch.add(-beta * second, beta * value)
        return Proposal(batch.target(second) - value, second, second_change=change)


class GreedyGQ(_TwoSpeeds):
    """w moves by δ φ − (φ · h) ∇τ_n, while h ← h + β (δ − φ · h) φ, with α ≪ β.

    Maei, Szepesvári, Bhatnagar and Sutton, ICML 2010. At depth 1, ∇τ_n is their γ φ(s', a*).
    """

    differentiates_target: ClassVar[bool] = True
    needs_linear: ClassVar[bool] = True
    takes_eta: ClassVar[bool] = False

    @classmethod
    def derived_defaults(cls, settings: dict[str, Any], env: Any) -> dict[str, Any]:
        return {"second_rate": min(5 * settings["learning_rate"], 1)}

    def second_weights(self, weights: Weights) -> Weights:
        return jnp.zeros_like(weights)

    def propose(self, weights: Weights, second: Weights, batch: Batch, step: Step) -> Proposal:
        targets, gradient_of = jax.vjp(batch.target, weights)
        errors, expected = targets - batch.value(weights), batch.value(second)
        (correction,) = gradient_of(-expected / batch.size)
        beta = rate_at(self.second_rate, step, weights)
        change = batch.add(jnp.zeros_like(second), beta * (errors - expected))
        return Proposal(errors, second, correction, change)


def _within(weights: Weights, radius: Any) -> Weights:
    if radius is None:
        return weights
    return trees.times(radius / jnp.maximum(trees.norm(weights), radius), weights)
