"""DP-FedAvg (McMahan et al., 2018), with a unit as what is protected."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Unpack

from numpy.typing import ArrayLike

from fl_naf.accounting import Guarantee, PrivacyPlan
from fl_naf.errors import InputError
from fl_naf.strategies.base import UnitStrategy
from fl_naf.strategies.options import StrategyOptions
from fl_naf.training.optimizer import ServerStep
from fl_naf.training.spec import ModelSpec


class DPFedAvg(UnitStrategy):
    """Train one model that is differentially private under adding or removing a unit.

    Each round takes every unit with probability `plan.sampling_rate`, clips each update's joint
    norm, adds Gaussian noise to the sum, and divides by the plan's expected cohort. A round that
    is empty, or whose clients all fail, is noised and charged like any other. If the plan has a
    `clip_quantile`, the clip norm follows that quantile of the norms (Andrew et al., 2021).

    A plan with banded or BLT noise (`PrivacyPlan.calibrate(noise=...)`) chooses its cohorts in its
    own way, and has later rounds' noise cancel that of earlier ones.

    Parameters
    ----------
    plan
        The sampling, clipping, noise and number of rounds.
    preconditioner
        By array key, a square matrix R for that array's last axis. An update u is clipped as uR,
        and the noisy sum s is applied as sRᵀ. A good R makes uR equally long in all directions.
        Like the initial arrays, it must owe nothing to a protected unit.
    steady_steps
        Under adaptive clipping, scale each noisy mean by the first clip norm over the round's. The
        step and its noise then keep the size that the server's learning rate was chosen for.
        Correlated noise cancels only so, and is refused with adaptive clipping unless this is set.
    server_step
        `server_step(arrays, mean)` takes the place of the multiplication by Rᵀ. From the model and
        the noisy mean of the clipped uR, both by key, it makes the update that the optimiser is
        given. Apart from those two, it must read nothing that a protected unit has touched. It runs
        before the round is committed, so it must keep and show nothing of the mean, and must not
        fail because of it: a resumed round gets fresh noise.
    **options
        `optimizer`, `train_config`, `frozen`, `structure`, `roster`, `folder`, `seed`,
        `fraction_evaluate` and `client_metrics`: see `fl_naf.strategies.options.StrategyOptions`.
    """

    _name = "dp"

    def __init__(
        self,
        plan: PrivacyPlan,
        *,
        preconditioner: Mapping[str, ArrayLike] | None = None,
        steady_steps: bool = False,
        server_step: ServerStep | None = None,
        **options: Unpack[StrategyOptions],
    ) -> None:
        if not isinstance(plan, PrivacyPlan):
            raise InputError(f"DPFedAvg takes a PrivacyPlan, not {type(plan).__name__}.")
        if not isinstance(preconditioner, Mapping | None):
            raise InputError("The preconditioner must map arrays' keys to matrices.")
        if not (server_step is None or callable(server_step)):
            raise InputError(f"server_step must be a function, not {type(server_step).__name__}.")
        if plan.correlated and plan.clip_quantile is not None and not steady_steps:
            raise InputError(
                f"With adaptive clipping, {plan.kind} noise needs steady_steps=True. Otherwise "
                "each round's noise has another scale, and no longer cancels earlier rounds'."
            )
        spec = ModelSpec(
            "dp-fedavg",
            plan.cohort,
            plan.rounds,
            plan.clip_norm,
            plan=plan,
            preconditioner=dict(preconditioner or {}),
            steady_steps=steady_steps and plan.clip_quantile is not None,
            server_step=server_step,
        )
        super().__init__(spec, options)
        self._plan = plan

    @property
    def plan(self) -> PrivacyPlan:
        """The plan that this strategy follows."""
        return self._plan

    def guarantee(self, group: int = 1) -> Guarantee:
        """The guarantee of the rounds that `start` has released, resumed ones included.

        Before `start`, and for a strategy that `Parallel` runs, it is that of the whole plan.
        """
        rounds = self._started[0].state.completed if self._started else None
        return self._plan.guarantee(group=group, rounds=rounds)


class StandInDPFedAvg(DPFedAvg):
    """A trial on public units, whose ε means nothing and is not shown."""

    def _specs(self, name: str) -> dict[str, ModelSpec]:
        return {name: replace(super()._specs(name)[name], stand_in=True)}
