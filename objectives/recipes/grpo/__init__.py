"""The GRPO recipe. Start reading at `loop.train`."""

from objectives.recipes.grpo.config import GRPOConfig
from objectives.recipes.grpo.evaluation import evaluate
from objectives.recipes.grpo.loop import train

__all__ = ["GRPOConfig", "evaluate", "train"]
