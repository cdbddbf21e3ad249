"""What a critic needs around the advantages: its memory run over the rollout, and its targets' scale."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.modules import set_recurrent_mode

from objectives import BatchView, Steps, ValueNorm
from objectives._utils.distributed import Group
from objectives.networks.memory import Memory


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


class LearnValueNorm(nn.Module):
    """Updates `norm` with a rollout's value targets."""

    def __init__(self, norm: ValueNorm, layout: Steps, process_group: Group) -> None:
        super().__init__()
        self.norm, self._layout, self._process_group = norm, layout, process_group

    def forward(self, rollout: TensorDictBase) -> TensorDictBase:
        view = BatchView(rollout, self._layout)
        targets = view.number(self._layout.value_target)
        self.norm.update(targets, view.real().mask, process_group=self._process_group)
        return rollout
