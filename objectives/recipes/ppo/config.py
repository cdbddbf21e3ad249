"""The options of ``objectives train ppo`` and ``objectives train mappo``."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from objectives.recipes.run import RunConfig, RunError
from objectives.recipes.run.config import Json

if TYPE_CHECKING:
    Named = str | Callable[..., Any]
else:  # on the command line and in config.json it is text
    Named = str

NETWORKS = ("auto", "mlp", "cnn")
_SHORTEST_SLICE = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOConfig(RunConfig):
    """Train a policy with PPO. Under torchrun, the sizes are totals that the processes share.

    Examples:
        >>> PPOConfig(env="CartPole-v1", frames=5000, frames_per_batch=1024).iterations
        5
    """

    recipe: ClassVar[str] = "ppo"
    fixed: ClassVar[tuple[str, ...]] = ("seed", "env", "num_envs", "frames_per_batch", "hidden", "tanh")
    fixed += ("network", "memory", "normalize_values", "init_from", "activation", "init_std")
    fixed += ("actor_inputs", "critic_inputs")

    env: Named = "golf"
    """golf (built in), a Gymnasium id, envpool:ID, vmas:SCENARIO, file.py:function or module:function."""
    env_kwargs: Json | None = None
    """Arguments for the environment, as a JSON object."""
    frames: int = 350_000
    """Environment steps to train on, rounded up to whole batches."""
    num_envs: int = 32
    """Environments that are stepped side by side; in each worker, if there are workers."""
    frames_per_batch: int = 2048
    """Steps to collect for each update."""
    epochs: int = 10
    """Passes over each batch."""
    minibatch_size: int = 256
    """Steps in each optimiser step."""
    stop_kl: float | None = None
    """End an update after an epoch whose kl_approx is above this."""
    init_from: Path | None = None
    """A run whose weights and normalisers this one starts from."""
    eval_episodes: int = 32
    """Episodes that measure the policy before and after the training. 0 turns that off."""
    eval_every: int | None = None
    """Also measure the policy after every so many frames, and keep the best one."""

    lr: float = 2e-3
    """Adam's learning rate at the start."""
    adaptive_lr: float | None = 0.025
    """A KL to aim at: divide the rate by 1.5 after an update with over twice this, multiply it under half."""
    anneal_lr: bool = True
    """Lower the learning rate linearly to 0, and in the last quarter the KL of --adaptive-lr too."""
    max_grad_norm: float | None = 0.5
    """The bound on the gradient's norm."""
    gamma: float = 0.99
    """The discount."""
    gae_lambda: float = 0.92
    """GAE's trade of variance for bias."""
    recompute_advantages: bool = True
    """Run GAE again before each epoch, with the critic as it then is."""

    clip: float | None = 0.2
    """How far the ratio may move from 1. None, with a KL penalty, gives the penalty form of PPO."""
    value_coef: float = 0.5
    """The weight of the critic's squared error."""
    value_clip: float | None = None
    """How far a value may move from the stored one."""
    entropy_coef: float | None = None
    """The weight of the entropy bonus. By default 0.002, or 0 for mappo, but 0.15 in a turn-based game."""
    kl_coef: float | None = None
    """The weight of a KL penalty against the old policy. By default none, or 0.2 with --kl-target."""
    kl_target: float | None = None
    """Adapt the penalty's weight to keep the KL near this."""
    kl_estimator: Literal["exact", "k1", "k2", "k3", "abs"] = "exact"
    """How the penalty's KL is computed."""

    network: Named = "auto"
    """The encoder: auto (a CNN for each image), mlp (all is flattened), cnn, or file.py:function."""
    actor_inputs: tuple[str, ...] | None = None
    """The parts of the observation that the policy sees. By default all."""
    critic_inputs: tuple[str, ...] | None = None
    """The parts of the observation that the critic sees. By default all."""
    memory: Literal["lstm", "gru"] | None = None
    """A recurrent layer behind the encoder, for the actor and the critic."""
    slice_length: int | None = None
    """With --memory, the steps that the gradient goes back through. By default 16, or the next that fits."""
    hidden: tuple[int, ...] = (64, 64)
    """The widths of the hidden layers, in the actor and in the critic."""
    activation: Literal["tanh", "relu", "elu"] = "tanh"
    """The activation of the hidden layers."""
    init_std: float = 0.4
    """The first deviation of a continuous action, in units of half its range if it has one."""
    tanh: bool = False
    """Squash bounded actions with a tanh, where otherwise the environment clips them."""
    normalize_observations: bool = True
    """Standardise observations by their running moments."""
    normalize_rewards: bool = True
    """Divide rewards by the running deviation of the discounted return."""
    normalize_values: bool = False
    """Train the critic on targets that are standardised by their running moments."""

    collector: Literal["sync", "async", "ray"] = "sync"
    """Collect in this process, in worker processes while it trains, or in Ray actors."""
    workers: int = 2
    """The number of worker processes or Ray actors."""
    max_age: int | None = None
    """Drop the steps that a policy more than this many updates old has taken. By default, twice --workers."""
    ray_address: str | None = None
    """The Ray cluster to join. By default a local one is started."""

    trace: bool = True
    """Trace the update and the policy, and repeat only their kernels. Turn this off to debug or edit them."""
    compile: bool = False
    """Compile the update, and on CUDA capture it as a graph."""
    bf16: bool = False
    """Run the hidden layers under bfloat16 autocast."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("frames", "num_envs", "frames_per_batch", "epochs", "minibatch_size", "workers")
        self.require_positive("eval_every", "lr", "max_grad_norm", "clip", "value_coef", "value_clip")
        self.require_positive("kl_target", "stop_kl", "slice_length", "adaptive_lr", "init_std")
        self.require_between("entropy_coef", "kl_coef", "max_age", low=0)
        self.require_between("eval_episodes", low=int(self.eval_every is not None))
        self.require_between("gamma", "gae_lambda", low=0, high=1)
        if not self.hidden or min(self.hidden) < 1:
            raise RunError(f"--hidden needs one or more widths above 0, but is {list(self.hidden)}.")
        if self.frames_per_batch % self.num_envs:
            sizes = f"--frames-per-batch ({self.frames_per_batch}) must be a multiple of"
            raise RunError(f"{sizes} --num-envs ({self.num_envs}).")
        if self.kl_target is not None and self.kl_coef == 0:
            raise RunError("--kl-target cannot adapt a --kl-coef of 0. Give one above 0, or leave it out.")
        if self.ray_address is not None and self.collector != "ray":
            raise RunError("--ray-address needs --collector ray.")
        if self.slice_length is not None and self.memory is None:
            raise RunError("--slice-length needs --memory.")
        if (steps := self.frames_per_batch // self.num_envs) % self.slice_steps:
            sizes = f"--frames-per-batch / --num-envs ({steps}) must be a multiple of"
            raise RunError(f"{sizes} --slice-length ({self.slice_length}).")
        self.keep_as_json("env_kwargs", example='{"size": 5}')
        if isinstance(self.network, str) and self.network not in NETWORKS and ":" not in self.network:
            raise RunError(f"--network must be auto, mlp, cnn or file.py:function, but is {self.network!r}.")

    @property
    def slice_steps(self) -> int:
        """How many steps stay together in the buffer."""
        steps = self.frames_per_batch // self.num_envs
        fitting = (length for length in range(_SHORTEST_SLICE, steps) if steps % length == 0)
        return 1 if self.memory is None else self.slice_length or next(fitting, steps)

    @property
    def busy_cores(self) -> int:
        """How many cores the workers need."""
        return 0 if self.collector == "sync" else self.workers

    @property
    def iterations(self) -> int:
        """The number of batches in the run."""
        return -(-self.frames // self.frames_per_batch)

    def share_of(self, world_size: int) -> "PPOConfig":
        """These options, with the sizes that fall to one of `world_size` processes."""
        if self.num_envs % world_size or self.minibatch_size % world_size:
            sizes = f"--num-envs ({self.num_envs}) and --minibatch-size ({self.minibatch_size})"
            raise RunError(f"{sizes} must be multiples of the number of processes ({world_size}).")
        return dataclasses.replace(
            self,
            num_envs=self.num_envs // world_size,
            minibatch_size=self.minibatch_size // world_size,
            frames_per_batch=self.frames_per_batch // world_size,
            frames=self.iterations * self.frames_per_batch // world_size,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MAPPOConfig(PPOConfig):
    """Train a team with MAPPO: a policy for each group of alike agents, and critics that see them all.

    Examples:
        >>> MAPPOConfig(env="vmas:navigation", env_kwargs={"n_agents": 3}, frames=64_000).iterations
        10
    """

    recipe: ClassVar[str] = "mappo"

    env: Named = "vmas:balance"
    """vmas:SCENARIO, or a function that returns an environment with several agents: file.py:function."""
    frames: int = 300_000
    """Environment steps to train on, rounded up to whole batches."""
    num_envs: int = 64
    """Environments that are stepped side by side; in each worker, if there are workers."""
    frames_per_batch: int = 6400
    """Steps to collect for each update."""
    minibatch_size: int = 400
    """Steps in each optimiser step."""
    adaptive_lr: float | None = None
    """A KL to aim at: divide the rate by 1.5 after an update with over twice this, multiply it under half."""
    gae_lambda: float = 0.95
    """GAE's trade of variance for bias."""
    recompute_advantages: bool = False
    """Run GAE again before each epoch, with the critic as it then is."""
    init_std: float = 1.0
    """The first deviation of a continuous action, in units of half its range if it has one."""
