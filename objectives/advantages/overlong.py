"""A soft penalty on answers that come close to the length limit."""

import torch
from torch import Tensor

from objectives._utils.checks import Scalar, check_number, check_type
from objectives._utils.distributed import Group
from objectives._utils.keys import Key, show, with_suffix
from objectives.advantages.module import BatchModule
from objectives.advantages.tokens import is_last_turn, on_last_token
from objectives.batch.layout import Tokens
from objectives.batch.rewards import check_nothing_lost
from objectives.batch.turns import Turns
from objectives.batch.view import BatchView


class OverlongPenalty(BatchModule):
    """Lowers the reward by factor · clip((L - max_length + buffer) / buffer, 0, 1) (Yu et al., 2025).

    L counts the episode's chosen tokens, so tool output is free. The episode's last turn pays, at its last
    chosen token if the reward is per token. Run it before an advantage module.

    It keeps the reward from before and after under the reward's key with `_unpenalised` and `_penalised`
    added. A second call starts from the first of them, and so does not charge twice.

    Args:
        max_length: The length from which the whole `factor` is charged.
        buffer: How many tokens before that the penalty begins.
        factor: The largest penalty.
        layout: Where things are.
        process_group: The ranks that an episode's rows may span.

    Examples:
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(
        ...     token_mask=torch.arange(8) < torch.tensor([[3], [5], [8]]),
        ...     next={"reward": torch.ones(3)},
        ...     batch_size=[3],
        ... )
        >>> OverlongPenalty(8, 4)(batch)["next", "reward"]
        tensor([1.0000, 0.7500, 0.0000])
    """

    def __init__(
        self,
        max_length: int,
        buffer: int,
        *,
        factor: Scalar = 1.0,
        layout: Tokens = Tokens(),
        process_group: Group = None,
    ) -> None:
        super().__init__(layout)
        check_type("OverlongPenalty's layout", layout, Tokens, "Tokens()")
        check_number("max_length", max_length, above=0)
        check_number("buffer", buffer, above=0, high=max_length)
        check_number("factor", factor)
        self.max_length, self.buffer, self.factor = max_length, buffer, factor
        self.process_group = process_group
        self._declare()

    def _records(self) -> list[Key]:
        return [with_suffix(self.layout.reward, suffix) for suffix in ("_unpenalised", "_penalised")]

    def _keys(self) -> tuple[list[Key], list[Key]]:
        return [self.layout.reward], [self.layout.reward, *self._records()]

    def _write(self, view: BatchView) -> None:
        check_nothing_lost(view, self.layout.reward)
        valid, reward, turns = view.decisions(), self._unpenalised(view), Turns(view, self.process_group)
        own = valid.sequence_sum(reward.new_ones(view.shape))
        length = turns.total(own) * (is_last_turn(turns, valid) & (own > 0))
        penalty = self.factor * ((length - self.max_length + self.buffer) / self.buffer).clamp(0, 1)
        lowered = reward - (on_last_token(penalty, valid) if reward.shape == view.shape else penalty)
        shape = view.tensor(self.layout.reward).shape
        for key, value in zip(self._keys()[1], (lowered, reward, lowered), strict=True):
            view.write(key, value.reshape(shape).clone())

    def _unpenalised(self, view: BatchView) -> Tensor:
        reward, (before, after) = view.number(self.layout.reward), self._records()
        if view.find(before) is None:
            return reward
        if not torch.allclose(reward, view.number(after).to(reward.dtype), rtol=0, atol=0, equal_nan=True):
            raise ValueError(
                f"{show(self.layout.reward)} has changed since OverlongPenalty lowered it, and may or may "
                f"not hold the penalty. If it is a new reward, delete {show(before)} first."
            )
        return view.number(before)
