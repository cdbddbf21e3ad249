"""TorchRL environments for the recipes and tutorials."""

from objectives_envs.golf import Golf
from objectives_envs.gym_batch import GymBatch
from objectives_envs.registry import make_env
from objectives_envs.text import TextEnv
from objectives_envs.vmas_batch import VmasBatch
from objectives_envs.zoo_batch import ZooBatch

__all__ = ["Golf", "GymBatch", "TextEnv", "VmasBatch", "ZooBatch", "make_env"]
