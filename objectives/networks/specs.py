"""What the networks need to know of an environment: its groups of agents, and one decision's specs."""

from typing import Any

from tensordict import unravel_key
from tensordict.utils import NestedKey
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, TransformedEnv

Group = str | None  # None stands for a lone agent, whose entries are at the root


def declared(env: EnvBase, name: str, default: Any) -> Any:
    """What one of our environments says of itself. Under `getattr`, a `ParallelEnv` would start."""
    base = env.base_env if isinstance(env, TransformedEnv) else env
    return getattr(base, name) if hasattr(type(base), name) else default


def groups_of(env: EnvBase) -> list[Group]:
    """The names of the groups of agents, each of which has a policy. ``[None]`` for a lone agent."""
    acting = [name for name, spec in env.full_action_spec.items() if isinstance(spec, Composite)]
    shown = {
        name: spec for name in acting if isinstance(spec := env.observation_spec.get(name, None), Composite)
    }
    return [name for name, spec in shown.items() if "observation" in spec or spec.ndim > env.ndim] or [None]


def has_agents(env: EnvBase) -> bool:
    """Whether the environment's entries are under groups of agents."""
    return groups_of(env) != [None]


def has_state(env: EnvBase) -> bool:
    """Whether the environment shows a ``state`` of the whole team."""
    return has_agents(env) and "state" in env.observation_spec


def chosen_group(env: EnvBase, group: Group) -> Group:
    """Check that `group` exists and return it. None stands for the environment's only group."""
    groups = groups_of(env)
    if group is None and len(groups) == 1:
        return groups[0]
    if group not in groups:
        raise ValueError(f"The environment's groups of agents are {groups}. Name one of them with group=.")
    return group


def key_in(group: Group, *names: NestedKey) -> NestedKey:
    """Return the key of an entry in `group`, or at the root for a single agent."""
    return unravel_key(names if group is None else (group, *names))


def group_of(key: NestedKey, env: EnvBase) -> Group:
    """Return the group that holds the entry `key`, or None if it is at the root."""
    return key[0] if isinstance(key, tuple) and key[0] in groups_of(env) else None


def one_decision(spec: TensorSpec, key: NestedKey, env: EnvBase) -> TensorSpec:
    """Drop the dimensions of the batch and the agents from `spec`, the spec of the entry `key`."""
    dims = env.ndim + (group_of(key, env) is not None)
    return spec[(0,) * dims] if dims else spec


def agents_in(env: EnvBase, group: Group) -> tuple[int, ...]:
    """Return the size of the group's dimension of agents, or nothing for a single agent."""
    actions = () if group is None else env.full_action_spec[group].values(True, True)
    return tuple(spec.shape[env.ndim] for spec in actions)[:1]


def reward_key(env: EnvBase, group: Group) -> NestedKey:
    """Return the key of the group's own reward, or else of the environment's only one."""
    own = key_in(group, "reward")
    return own if own in env.reward_keys else env.reward_key
