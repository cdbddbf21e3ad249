"""Builds the actors and the policy from the options."""

from collections.abc import Mapping
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase
from torchrl.modules import ProbabilisticActor

from objectives.networks import make_actor, make_critic
from objectives.networks.inputs import inputs_of, refuse_taken
from objectives.networks.specs import Group, groups_of, key_in
from objectives.recipes.ppo.config import NETWORKS, PPOConfig
from objectives.recipes.ppo.environment import input_names
from objectives.recipes.ppo.normalize import normalizer_for
from objectives.recipes.ppo.policy.acting import Acting, Policy, Team
from objectives.recipes.run import RunError, import_function
from objectives.recipes.run.errors import first_line

# What collecting, the replay buffer and the loss write or look for, beside the networks' own outputs.
_TAKEN = (
    "state_value",
    "critic_features",
    "advantage",
    "value_target",
    "state_value_in_reward_units",
    "index",
    "policy_version",
    "policy_age",
    "endings",
    "generation_log_prob",
    "priority_weight",
    "shifted_valid",
)


def build_actors(config: PPOConfig, env: EnvBase) -> dict[Group, ProbabilisticActor]:
    """Build an actor for each group of alike agents, by the group's name. A single agent's name is None."""
    network = config.network
    if isinstance(network, str) and network not in NETWORKS:
        network = import_function(network, "--network")
    names = ("hidden", "activation", "init_std", "tanh", "bf16", "memory")
    options: dict[str, Any] = {name: getattr(config, name) for name in names}
    if config.memory is not None and env.takes_turns:
        raise RunError("--memory cannot serve a turn-based game. Put the past moves into the observation.")
    seen = {group: input_names(config, env, group, "actor") for group in groups_of(env)}
    try:
        refuse_taken(env, [key_in(group, name) for group in (None, *seen) for name in _TAKEN])
        return {
            group: make_actor(env, inputs=seen[group], network=network, group=group, **options)
            for group in seen
        }
    except Exception as error:  # also whatever the user's network raises
        raise RunError(f"cannot build the network: {type(error).__name__}: {first_line(error)}") from error


def build_critic(
    config: PPOConfig, env: EnvBase, actor: ProbabilisticActor, group: Group
) -> TensorDictModuleBase:
    """Build the critic of `group`. Under ``mappo`` it sees the whole team."""
    options: dict[str, Any] = {name: getattr(config, name) for name in ("hidden", "activation", "bf16")}
    seen = input_names(config, env, group, "critic")
    return make_critic(
        env, inputs=seen, central=config.recipe == "mappo", actor=actor, group=group, **options
    )


def build_policy(config: PPOConfig, env: EnvBase, actors: Mapping[Group, ProbabilisticActor]) -> Acting:
    """Build the policy that acts in `env`. It normalises observations, and uses the actors' live weights."""
    members = [
        Policy(
            actor,
            normalizer_for(env, inputs_of(env, group, input_names(config, env, group, "actor")).leaves)
            if config.normalize_observations
            else None,
        )
        for group, actor in actors.items()
    ]
    return Team(members) if len(members) > 1 else members[0]
