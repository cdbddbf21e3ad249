"""What to do about steps that an older policy took."""

from tensordict import TensorDictBase
from torch import nn
from torchrl.modules import ProbabilisticActor

from objectives import Rescore, Steps
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.ppo.policy import Acting


class Staleness(nn.Module):
    """Writes each step's ``policy_age``, the number of updates since the weights that took it.

    For rollouts from workers it also writes ``generation_log_prob``, which the loss's `Correction` reads, and
    masks the steps that are older than ``--max-age``. Call it before `Rescore` replaces the stored
    distributions.
    """

    def __init__(self, config: PPOConfig, policy: Acting, actor: ProbabilisticActor, layout: Steps) -> None:
        super().__init__()
        self.policy = policy
        self.max_age = 2 * config.workers if config.max_age is None else config.max_age
        # The actor's last module has no network: it builds the distributions from their stored arguments.
        score = Rescore(actor[-1], layout=layout, into=layout.generation_log_prob)
        self.score_as_taken = None if config.collector == "sync" else score

    def forward(self, rollout: TensorDictBase) -> TensorDictBase:
        rollout["policy_age"] = self.policy.version - rollout["policy_version"]
        if self.score_as_taken is not None:
            self.score_as_taken(rollout)
            rollout["collector", "mask"] = rollout["policy_age"] <= self.max_age
        return rollout
