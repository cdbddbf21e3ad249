"""PPO that clips each head's ratio on its own, which the library does not offer, to compare with."""

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.modules import ProbabilisticActor

from objectives import KL, Clip, Decisions, Drop, Objective, PolicyTerm, Steps, TermOutput, ValueTerm
from objectives.recipes.ppo import PPOConfig


class PerHeadPolicyTerm(PolicyTerm):
    """The sum of the heads' clipped surrogates. At a ratio of 1 its gradient is that of the joint one."""

    def __init__(self, eps: float) -> None:
        super().__init__(Clip(eps))
        self.eps = eps

    def forward(self, step: Decisions) -> TermOutput:
        advantage, gains = step.read(step.layout.advantage), []
        for head in step.scores.heads:
            old = head.stored_log_prob(step.view, head.draw.log_prob_keys[head.key])
            ratio = (head.per_decision(head.log_prob) - old).clamp(-20, 20).exp()
            gains.append(
                torch.minimum(ratio * advantage, ratio.clamp(1 - self.eps, 1 + self.eps) * advantage)
            )
        # The metrics stay those of the joint ratio, so that the two kinds of run can be compared.
        return TermOutput(-torch.stack(gains).sum(0), super().forward(step).metrics)


def build_loss(
    config: PPOConfig,
    actor: ProbabilisticActor,
    critic: TensorDictModuleBase,
    kl: KL | None,
    layout: Steps,
    env: object,
) -> Objective:
    """Stands in for the recipe's function of this name, under the default options."""
    terms = [PerHeadPolicyTerm(config.clip), ValueTerm(critic, coef=config.value_coef)]
    return Objective(actor, terms=terms, layout=layout, filters=[Drop("mask_sample")])
