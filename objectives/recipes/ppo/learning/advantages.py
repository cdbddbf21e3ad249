"""What a rollout needs before the loss: the age of its steps, its values, and its advantages."""

from typing import Any, cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.modules import ProbabilisticActor, set_recurrent_mode

from objectives import GAE, BatchView, Objective, Rescore, Steps, ValueTerm
from objectives._utils.distributed import Group
from objectives.networks.memory import Memory
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.ppo.policy import Acting


def build_advantage(config: PPOConfig, loss: Objective) -> nn.Module:
    """Build GAE for the critic of `loss`. It writes a rollout's values, advantages and value targets."""
    term, layout = cast(ValueTerm, loss.terms["critic"]), cast(Steps, loss.layout)
    stages: list[nn.Module] = [] if config.memory is None else [RecurrentValues(term.critic)]
    options: dict[str, Any] = {"gamma": config.gamma, "value_norm": term.value_norm, "layout": layout}
    stages.append(GAE(None if stages else term.critic, lmbda=config.gae_lambda, **options))
    return nn.Sequential(*stages)


class Staleness(nn.Module):
    """Writes ``policy_age``: for each step, the number of updates made since the policy took it.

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


class RecurrentValues(nn.Module):
    """Writes ``state_value`` now and under ``next``, and brings the stored recurrent states up to date.

    Those of a worker come from older weights. After this, a slice that starts from its stored state
    continues the one before it exactly. Each next state is valued by one step of its own, since an agent
    may be cut off while the others go on.
    """

    def __init__(self, critic: TensorDictModuleBase) -> None:
        super().__init__()
        self.critic = critic
        (self.memory,) = (module for module in critic.modules() if isinstance(module, Memory))

    @torch.no_grad()
    def forward(self, rollout: TensorDictBase) -> TensorDictBase:
        memory, value_key = self.memory, self.critic.out_keys[-1]
        with set_recurrent_mode(True):
            now = self.critic(rollout.copy())
        after = rollout[memory.next_key] = now[memory.next_key]
        before = torch.cat([rollout[memory.state_key][:, :1], after[:, :-1]], 1)
        rollout[memory.state_key] = before.masked_fill(rollout[memory.init_key], 0)
        with set_recurrent_mode(False):
            later = self.critic(rollout["next"].copy())
        return rollout.set(value_key, now[value_key]).set(("next", value_key), later[value_key])


def update_value_norm(loss: Objective, rollout: TensorDictBase, process_group: Group) -> None:
    """With ``--normalize-values``, add the rollout's value targets to the running moments."""
    if (norm := cast(ValueTerm, loss.terms["critic"]).value_norm) is not None:
        view = BatchView(rollout, loss.layout)
        targets = view.number(cast(Steps, loss.layout).value_target)
        norm.update(targets, view.real().mask, process_group=process_group)
