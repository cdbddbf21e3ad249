"""``--init-from``: beginning with the weights of another run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torchrl.envs import EnvBase

from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.run import RunError, load_checkpoint
from objectives.recipes.run.checkpoint import require_checkpoint
from objectives.recipes.run.config import flag
from objectives.recipes.run.errors import note
from objectives.recipes.run.folder import read_options

_CRITIC = "terms.critic."


def init_from(
    config: PPOConfig, env: EnvBase, shared: Mapping[str, Any], normalize: Any, *, resume: bool
) -> None:
    """Load the policy of ``--init-from``, and its critics if they fit. A resumed run keeps its own."""
    if config.init_from is None or (resume and config.out is not None and load_checkpoint(config.out)):
        return
    folder, policy = config.init_from, shared["policy"]
    saved = _checkpoint_of(folder, config)
    try:
        policy.load_state_dict(saved["shared"]["policy"])
    except RuntimeError as error:
        raise RunError(
            f"the policy in {folder} does not fit this run. It needs the same observations and actions, and "
            "the same --network, --memory, --hidden and --normalize-observations."
        ) from error
    _require_same_spaces(folder, saved["per_rank"][0]["env"]["spaces"], env.describe_spaces())
    policy.version.zero_()
    losses = [name for name in shared if name.endswith("loss")]
    wanted = [(shared[name], saved["shared"].get(name, {}), _CRITIC) for name in losses]
    wanted.append((normalize, saved["per_rank"][0]["normalize"], ""))
    is_alike = read_options(folder).get("critic_inputs") == config.to_json()["critic_inputs"]
    if is_alike and all(
        _shapes(part.state_dict(), prefix) == _shapes(state, prefix) for part, state, prefix in wanted
    ):
        for part, state, prefix in wanted:
            part.load_state_dict(_learnt(state, prefix), strict=False)
    else:
        note(f"the critic in {folder} does not fit this run, so only the policy is taken from there.")


def _checkpoint_of(folder: Path, config: PPOConfig) -> dict[str, Any]:
    theirs = read_options(folder)
    if theirs.get("recipe") not in ("ppo", "mappo"):
        raise RunError(
            f"--init-from needs a run of ppo or mappo, but {folder} is one of {theirs.get('recipe')}."
        )
    if theirs.get("tanh", PPOConfig.tanh) != config.tanh:  # the weights would fit, and mean other actions
        raise RunError(f"{folder} was trained with --{'no-' * config.tanh}tanh. Give this run the same.")
    for name in ("activation", "actor_inputs"):
        if (then := theirs.get(name, getattr(PPOConfig, name))) != config.to_json()[name]:
            raise RunError(f"{folder} was trained with {flag(name)} {then}. Give this run the same.")
    return require_checkpoint(folder)


def _require_same_spaces(folder: Path, theirs: Mapping[str, str] | None, ours: Mapping[str, str]) -> None:
    """Refuse other bounds or another first choice. The weights would fit, but mean other actions."""
    if theirs is None:
        note(f"{folder} does not record its spaces, so only their sizes are compared with this run's.")
        return
    for name in {**theirs, **ours}:
        if (then := theirs.get(name, "absent")) != (now := ours.get(name, "absent")):
            raise RunError(
                f'--init-from needs the same spaces, but "{name}" is {then} in {folder}, and {now} here.'
            )


def _learnt(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Select the entries under `prefix`, except the running returns, which belong to episodes."""
    return {k: v for k, v in state.items() if k.startswith(prefix) and not k.endswith("discounted")}


def _shapes(state: Mapping[str, Tensor], prefix: str) -> dict[str, Any]:
    return {name: value.shape for name, value in _learnt(state, prefix).items()}
