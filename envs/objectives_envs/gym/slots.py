"""What passes between a policy and agents that have the same Gymnasium spaces."""

from typing import Any

import numpy as np
from gymnasium import spaces
from tensordict import TensorDictBase
from torchrl.data import Composite

from objectives_envs.gym._validation import Misfit
from objectives_envs.gym.masks import Masks, mask_in, options_of
from objectives_envs.gym.observations import observations_of
from objectives_envs.gym.spaces import action_spec, batch_actions, describe_space, split_actions


class AgentSlots:
    """Holds the observations and masks of `shape` agents, and converts a policy's actions for them."""

    def __init__(
        self,
        observed: spaces.Space,
        actions: spaces.Space,
        shape: tuple[int, ...],
        *,
        flatten: bool,
        masked: bool,
    ) -> None:
        self._actions, self._shape, self._has_choices = actions, shape, bool(options_of(actions))
        self._observations = observations_of(observed, shape, flatten=flatten)
        self.masks = Masks(actions, shape) if masked and self._has_choices else None
        self.action_spec = Composite(action=action_spec(actions)).expand(shape)
        self.descriptions = describe_space(actions, "action", bounds=True)
        self.descriptions |= describe_space(observed, "observation", bounds=False)
        self.specs = {"observation": self._observations.spec}
        if self.masks is not None:
            self.specs["action_mask"] = self.masks.spec

    def write(
        self,
        index: Any,
        observation: Any,
        info: Any,
        mask: Any = None,
        *,
        last: bool = False,
        ended: bool = False,
    ) -> None:
        """Store an observation and its mask. If `mask` is None, look in the observation and in `info`."""
        try:
            self._observations.write(index, observation)
        except Misfit:
            if not ended:  # nothing reads what comes with a termination
                raise
            self.clear(index)
        if self.masks is not None:
            self.masks.write(index, None if last else mask_in(observation, info) if mask is None else mask)
        elif info and self._has_choices and not last and mask_in(None, info) is not None:
            raise ValueError('info has an "action_mask" now, but had none after reset. Give it there too.')

    def write_rows(self, rows: Any, observations: Any) -> bool:
        """Store these rows of a whole batch at once if it is an array of plain vectors, and say if it is."""
        return self.masks is None and self._observations.write_rows(rows, observations)

    def keep_only(self, keys: list[Any]) -> None:
        """Drop the parts of the observation that are not among `keys`."""
        self._observations.keep_only([key[1:] for key in keys if key[:1] == ("observation",)])

    def write_given(self, index: Any, observation: Any, info: Any, mask: Any) -> None:
        """Store what a user passes to `act`. A missing mask is refused, and so is an unexpected one."""
        if self.masks is not None and mask is None and mask_in(observation, info) is None:
            raise ValueError(
                "This environment has an action mask outside its observation. Pass it too: "
                "act(observation, info), or act(observation, action_mask=env.action_masks())."
            )
        if self.masks is None and mask is not None:
            raise ValueError("This policy's environment has no action mask, so it cannot take one.")
        self.write(index, observation, info, mask)

    def clear(self, index: Any) -> None:
        """Show zeros for agents that are not there."""
        self._observations.clear(index)

    def read(self) -> dict[Any, Any]:
        """The entries, in tensors that later writes leave unchanged."""
        entries = {"observation": self._observations.read()}
        return entries if self.masks is None else entries | self.masks.read()

    def allows(self, entries: TensorDictBase) -> np.ndarray:
        """Where the action is one that the mask allows."""
        return np.ones(self._shape, dtype=bool) if self.masks is None else self.masks.allows(entries)

    def batched_actions(self, entries: Any) -> Any:
        """All agents' actions in the form that a vector environment takes."""
        batch = entries.get("action")
        return batch_actions(self._actions, batch if len(self._shape) == 1 else batch.flatten(0, 1))

    def actions(self, entries: Any) -> list[Any]:
        """Each agent's action in the space's own form, row by row."""
        return split_actions(self._actions, self.batched_actions(entries))
