"""Priorities for a prioritized replay buffer."""

from torch import nn
from torchrl.modules import set_recurrent_mode

from objectives._utils.keys import Key, as_key
from objectives.advantages.module import BatchModule
from objectives.batch.layout import Layout, Steps
from objectives.batch.value_units import check_units
from objectives.batch.view import BatchView
from objectives.functional.value_norm import ValueNorm, check_value_norm, in_reward_units
from objectives.scoring.modules import check_module, keys_in
from objectives.scoring.workspace import Workspace


class TDError(BatchModule):
    """Writes each sample's mean |value_target - value|, which `buffer.update_tensordict_priority` reads.

    It is a module of its own because a loss never changes its input.

    Args:
        critic: Gives the live value, so it must hold a shared trunk too.
            With `None` the stored `state_value` is used.
        key: Where to write; the buffer's `priority_key`.
        value_norm: The `ValueNorm` of the critic's `ValueTerm`, if it has one.
        layout: Where things are.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(state_value=[1.0, 2.0], value_target=[4.0, 1.0], batch_size=[2])
        >>> o.TDError(None)(batch)["td_error"]
        tensor([3., 1.])
    """

    def __init__(
        self,
        critic: nn.Module | None,
        *,
        key: Key = "td_error",
        value_norm: ValueNorm | None = None,
        layout: Layout = Steps(),
    ) -> None:
        super().__init__(layout)
        if critic is not None:
            check_module("critic", critic)
        check_value_norm(value_norm)
        self.critic, self.value_norm = critic, value_norm
        self.key = as_key("key", key)
        self._declare()

    def _keys(self) -> tuple[list[Key], list[Key]]:
        inputs = [self.layout.state_value] if self.critic is None else keys_in(self.critic)
        return [*inputs, self.layout.value_target], [self.key]

    def _place(self, key: Key) -> Key:
        return key  # it is per sample

    def _write(self, view: BatchView) -> None:
        check_units(view, self.layout.state_value, self.value_norm, "TDError")
        valid = view.decisions()
        if self.critic is None:
            value = view.number(self.layout.state_value)
        else:
            space = Workspace(view, valid)
            with set_recurrent_mode(True):
                space.run(self.critic)
            value = space.value()
        value = in_reward_units(value, self.value_norm)
        error = valid.sequence_mean((view.number(self.layout.value_target) - value).abs())
        view.batch.set(self.out_keys[0], error.reshape(view.batch.shape))
