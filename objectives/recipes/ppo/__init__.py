"""PPO and MAPPO. `loop.py` is the recipe, and these are the parts that it and your copy of it may import."""

from objectives.networks import make_actor, make_critic
from objectives.recipes.ppo.collection import open_collection
from objectives.recipes.ppo.config import MAPPOConfig, PPOConfig
from objectives.recipes.ppo.environment import build_env
from objectives.recipes.ppo.evaluation import episode_returns, evaluate, load_policy, measure, measure_if_due
from objectives.recipes.ppo.learning.advantages import Staleness, build_advantage, update_value_norm
from objectives.recipes.ppo.learning.flat import FlatParameters
from objectives.recipes.ppo.learning.loss import build_forward, build_kl, build_loss
from objectives.recipes.ppo.learning.metrics import (
    epoch_metrics,
    has_living,
    rollout_metrics,
    team_metrics,
    with_endings,
)
from objectives.recipes.ppo.learning.rate import LearningRate
from objectives.recipes.ppo.learning.untraced import Untraced
from objectives.recipes.ppo.normalize import build_normalize
from objectives.recipes.ppo.policy import build_actors, build_critic, build_policy
from objectives.recipes.ppo.starting import init_from

# isort: split
from objectives.recipes.ppo.loop import train  # last, since it imports the names above from here

__all__ = [
    "FlatParameters",
    "LearningRate",
    "MAPPOConfig",
    "PPOConfig",
    "Staleness",
    "Untraced",
    "build_actors",
    "build_advantage",
    "build_critic",
    "build_env",
    "build_forward",
    "build_kl",
    "build_loss",
    "build_normalize",
    "build_policy",
    "episode_returns",
    "epoch_metrics",
    "evaluate",
    "has_living",
    "init_from",
    "load_policy",
    "make_actor",
    "make_critic",
    "measure",
    "measure_if_due",
    "open_collection",
    "rollout_metrics",
    "team_metrics",
    "train",
    "update_value_norm",
    "with_endings",
]
