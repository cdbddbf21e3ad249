"""PPO and MAPPO. `loop.py` is the recipe; the other files are its parts."""

from objectives.networks import make_actor, make_critic
from objectives.recipes.ppo.config import MAPPOConfig, PPOConfig
from objectives.recipes.ppo.evaluation import episode_returns, evaluate, load_policy
from objectives.recipes.ppo.loop import train

__all__ = [
    "MAPPOConfig",
    "PPOConfig",
    "episode_returns",
    "evaluate",
    "load_policy",
    "make_actor",
    "make_critic",
    "train",
]
