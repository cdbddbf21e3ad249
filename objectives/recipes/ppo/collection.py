"""Three ways to collect rollouts, behind one interface: in this process, in worker processes, or on Ray."""

import contextlib
import copy
import dataclasses
import functools
import signal
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import Collector, MultiAsyncCollector
from torchrl.envs import EnvBase
from torchrl.weight_update import SharedMemWeightSyncScheme

from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.ppo.environment import build_env, env_source, reporting_failures, require_finite
from objectives.recipes.ppo.flat_rollouts import flat_rollouts, is_flat
from objectives.recipes.ppo.masking import mask_unusable
from objectives.recipes.ppo.policy import Acting
from objectives.recipes.run import Run, RunError
from objectives.recipes.run.cluster import ray_cluster
from objectives.recipes.run.errors import first_line, note

# The done flags say where trajectories end; ids would make the host wait for the device at each step.
_LEAN = {"track_traj_ids": False, "use_buffers": False, "auto_register_policy_transforms": False}


class LocalCollection:
    """Collects in this process. It acts with the live weights, so no step is ever stale.

    TorchRL's `Collector` does it, unless the environment can do without TensorDicts, which is a fifth faster.
    """

    def __init__(self, config: PPOConfig, env: EnvBase, policy: Acting, run: Run) -> None:
        _require_whole_slices(config, env)
        self._env, self._policy, self._run, self._frames = env, policy, run, config.frames_per_batch
        self._is_traced = config.trace
        self._rollouts: Iterator[TensorDictBase]
        self._begin()

    def _begin(self) -> None:
        env, policy = self._env, self._policy
        with reporting_failures():
            if self._is_traced and is_flat(env, policy):
                self._rollouts = (_finished(each, env) for each in flat_rollouts(env, policy, self._frames))
            else:
                options = {"frames_per_batch": self._frames, "device": env.device, **_LEAN}
                self._rollouts = iter(_Collector(env, policy, **options))

    def __next__(self) -> TensorDictBase:
        with reporting_failures():
            rollout = next(self._rollouts)
        return require_finite(rollout, self._env, steps_before=self._run.iteration * rollout.shape[-1])

    def state_dict(self) -> dict[str, Any]:
        episodes = self._env.save_episodes()
        return {**self._env.state_dict(), "in_flight": episodes, "spaces": self._env.describe_spaces()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = {name: value for name, value in state.items() if name != "spaces"}
        episodes = state.pop("in_flight")
        if episodes is not None and (lost := self._env.restore_episodes(episodes)):
            note(f"{lost} episodes in flight restart, since they could not be played again.")
        self._env.load_state_dict(state)
        self._begin()  # a collector holds the last observation that it saw

    def close(self) -> None:
        """Do nothing, since the environment belongs to the caller."""


class WorkerCollection:
    """Workers that collect on the CPU while the learner trains. Each rollout comes from one of them."""

    def __init__(self, config: PPOConfig, env: EnvBase, policy: Acting, run: Run) -> None:
        self._config, self._env, self._policy, self._run = config, env, policy, run
        _require_whole_slices(config, env)
        # The workers' copy: with the live weights they would act on every optimiser step, and age would blur.
        self._pushed = copy.deepcopy(policy).cpu().requires_grad_(False)
        self._cleanup = contextlib.ExitStack()
        self._collector: Any = None
        self._rollouts: Iterator[TensorDictBase] = iter(())

    def __next__(self) -> TensorDictBase:
        """Push the present weights, then take the rollout that has waited longest."""
        self._pushed.load_state_dict(self._policy.state_dict())
        try:
            if self._collector is None:  # not before, so that a resumed run starts from its own weights
                self._collector = self._start(self._env_makers())
                self._cleanup.callback(self._collector.shutdown, timeout=5)
                self._rollouts = iter(self._collector)
            self._announce_weights()
            return require_finite(next(self._rollouts).to(self._run.device), self._env, steps_before=None)
        except RunError:
            raise
        except Exception as error:  # whatever the environment or the transport raised
            raise RunError(
                f"a collection worker failed ({first_line(error)}). {self._run.how_to_resume}"
            ) from error

    def _env_makers(self) -> list[Callable[[], EnvBase]]:
        seeds = np.random.SeedSequence([self._run.seed, self._run.iteration]).generate_state(
            self._config.workers
        )
        return [functools.partial(_worker_env, self._config, int(seed >> 1)) for seed in seeds]

    def _start(self, env_makers: list[Callable[[], EnvBase]]) -> Any:
        scheme = SharedMemWeightSyncScheme(atomic=False)
        self._cleanup.callback(scheme.shutdown)  # left to its finaliser, it hangs the interpreter's exit
        return MultiAsyncCollector(
            env_makers,
            self._pushed.share_memory(),
            frames_per_batch=self._config.frames_per_batch,
            device="cpu",
            num_threads=torch.get_num_threads(),  # or TorchRL would choose the learner's
            weight_sync_schemes={"policy": scheme},
            collector_class=_Collector,
            use_buffers=False,  # the names in `info` may change
            init_fn=_leave_signals_to_the_learner,
            auto_register_policy_transforms=False,
        )

    def _announce_weights(self) -> None:
        """The weights are in shared memory already. TorchRL's update would hang on a dead worker."""

    def state_dict(self) -> dict[str, Any]:
        return {"in_flight": None, "spaces": self._env.describe_spaces()}  # workers start afresh

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        """Stop the workers."""
        self._cleanup.close()


class RayCollection(WorkerCollection):
    """The workers are Ray actors, on any machines of a cluster."""

    def __init__(self, config: PPOConfig, env: EnvBase, policy: Acting, run: Run) -> None:
        super().__init__(config, env, policy, run)
        cluster = ray_cluster(config.ray_address, cpus=config.workers, options=config.to_json())
        if self._cleanup.enter_context(cluster):  # the workers have the module, but maybe not its path
            self._config = dataclasses.replace(config, env=env_source(config.env))

    def _start(self, env_makers: list[Callable[[], EnvBase]]) -> Any:
        from torchrl.collectors import RayWeightUpdater
        from torchrl.collectors.distributed import RayCollector

        weights = TensorDict.from_module(self._pushed).data
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            # Through the object store, a push waits for no worker and needs no port of its own.
            updater = RayWeightUpdater(weights, [])
            collector = RayCollector(
                env_makers,
                self._pushed,
                frames_per_batch=self._config.frames_per_batch,
                total_frames=torch.iinfo(torch.int64).max,
                device="cpu",
                collector_kwargs=[dict(_LEAN) for _ in env_makers],
                collector_class=_Collector,
                remote_configs={"num_cpus": 1},
                weight_updater=updater,
            )
        updater.__init__(weights, collector.remote_collectors)  # which exist only now
        return collector

    def _announce_weights(self) -> None:
        self._collector.update_policy_weights_()


def open_collection(
    config: PPOConfig, env: EnvBase, policy: Acting, run: Run
) -> LocalCollection | WorkerCollection:
    """Start the collection that ``--collector`` names. ``next`` on it gives a rollout of ``[envs, time]``."""
    if config.collector == "sync":
        return LocalCollection(config, env, policy, run)
    return (RayCollection if config.collector == "ray" else WorkerCollection)(config, env, policy, run)


class _Collector(Collector):
    def rollout(self) -> TensorDictBase:
        return _finished(super().rollout(), self.env)


def _finished(rollout: TensorDictBase, env: Any) -> TensorDictBase:
    """Mask what is of no use, and add ``endings``: the sum and count of each number in a last ``info``."""
    mask_unusable(rollout, env)
    return rollout.set_non_tensor("endings", {name: sums.sum(0) for name, sums in env.take_endings().items()})


def _require_whole_slices(config: PPOConfig, env: EnvBase) -> None:
    """A function may return a batch of its own size, whatever ``--num-envs`` says."""
    if (size := env.batch_size[0]) != config.num_envs:
        if config.frames_per_batch % (multiple := size * config.slice_steps):
            raise RunError(
                f"the environment has {size} copies, so --frames-per-batch must be a multiple of {multiple}."
            )
        note(f"the environment has {size} copies, since its function takes no num_envs from --num-envs.")


def _worker_env(config: PPOConfig, seed: int) -> EnvBase:
    torch.manual_seed(seed)  # for the policy's sampling
    return build_env(config, num_envs=config.num_envs, device=torch.device("cpu"), seed=seed)


def _leave_signals_to_the_learner() -> None:
    """A terminal signals every process, but the learner needs its workers until it has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
