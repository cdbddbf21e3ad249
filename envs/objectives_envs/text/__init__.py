"""Prompts in, answers out, a reward for each: the environment, its data files, and a built-in task."""

from objectives_envs.text.answers import exact_answer
from objectives_envs.text.env import TextEnv
from objectives_envs.text.examples import DataError, Example, Task, hold_out
from objectives_envs.text.files import read_examples
from objectives_envs.text.math_answers import MathAnswer
from objectives_envs.text.rewards import Reward, RewardError
from objectives_envs.text.sums import sums

__all__ = [
    "DataError",
    "Example",
    "MathAnswer",
    "Reward",
    "RewardError",
    "Task",
    "TextEnv",
    "exact_answer",
    "hold_out",
    "read_examples",
    "sums",
]
