"""The GRPO recipe, and the parts that its training loop is made of. Start reading at `loop.train`."""

from objectives.recipes.grpo.config import GRPOConfig
from objectives.recipes.grpo.evaluation import Evaluation, evaluate
from objectives.recipes.grpo.model import LanguageModel
from objectives.recipes.grpo.rollouts import Rollouts, open_rollouts
from objectives.recipes.grpo.task import load_reward, load_task, reporting_task_errors

# isort: split
# The loop comes last because it imports the names above from this package, as a user's copy of it does.
from objectives.recipes.grpo.loop import train

__all__ = [
    "Evaluation",
    "GRPOConfig",
    "LanguageModel",
    "Rollouts",
    "evaluate",
    "load_reward",
    "load_task",
    "open_rollouts",
    "reporting_task_errors",
    "train",
]
