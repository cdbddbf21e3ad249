"""The policy that acts in the environment, and that `load_policy` returns."""

from objectives.recipes.ppo.policy.acting import Acting, Policy, Team
from objectives.recipes.ppo.policy.building import build_actors, build_critic, build_policy

__all__ = ["Acting", "Policy", "Team", "build_actors", "build_critic", "build_policy"]
