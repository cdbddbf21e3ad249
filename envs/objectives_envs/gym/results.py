"""What an environment's ``reset`` and ``step`` must return."""

from typing import Any

import numpy as np

RESET = ("observation", "info")
STEP = ("observation", "reward", "terminated", "truncated", "info")


def checked_result(result: Any, names: tuple[str, ...]) -> Any:
    """Return `result` if it has a value for each of `names`, which is `RESET` or `STEP`."""
    is_sequence = isinstance(result, (tuple, list))
    if is_sequence and len(result) == len(names):
        return result
    found = f"{len(result)} values" if is_sequence else f"one {type(result).__name__}"
    raise ValueError(
        f"{'step' if names is STEP else 'reset'} must return ({', '.join(names)}), but returns {found}. "
        "The interface of the old Gym is not supported."
    )


def write_reward(rewards: np.ndarray, index: Any, reward: Any) -> None:
    """Write one agent's reward."""
    try:
        rewards[index] = reward
    except (TypeError, ValueError) as error:
        raise ValueError(f"A reward must be one number, but is {reward!r}. Sum its parts.") from error
