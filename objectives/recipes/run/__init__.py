"""What every recipe needs around its loop: options, a run folder, checkpoints and a safe optimiser step."""

from objectives.recipes.run.checkpoint import load_checkpoint
from objectives.recipes.run.config import RunConfig
from objectives.recipes.run.device import choose_device
from objectives.recipes.run.epoch import summarize
from objectives.recipes.run.errors import Interrupted, RunError
from objectives.recipes.run.functions import import_function
from objectives.recipes.run.guard import GuardedStep
from objectives.recipes.run.ranks import replicate
from objectives.recipes.run.session import Run

__all__ = [
    "GuardedStep",
    "Interrupted",
    "Run",
    "RunConfig",
    "RunError",
    "choose_device",
    "import_function",
    "load_checkpoint",
    "replicate",
    "summarize",
]
