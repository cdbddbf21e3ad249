"""TorchRL environments for the recipes and tutorials."""

from objectives_envs.golf import Golf
from objectives_envs.gym.batch import GymBatch
from objectives_envs.multi_agent.vmas import VmasBatch
from objectives_envs.multi_agent.zoo import ZooBatch
from objectives_envs.registry import make_env
from objectives_envs.text import TextEnv
from objectives_envs.torchrl_batch import TorchRLBatch

__all__ = ["Golf", "GymBatch", "TextEnv", "TorchRLBatch", "VmasBatch", "ZooBatch", "make_env"]
