"""The PPO recipe, from top to bottom. Copy this file to change it: it imports only public names."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

from objectives import Agents, Rescore, Steps, Whiten, accumulate, trace
from objectives.recipes.ppo import (
    FlatParameters,
    LearningRate,
    PPOConfig,
    Staleness,
    Untraced,
    build_actors,
    build_advantage,
    build_critic,
    build_env,
    build_forward,
    build_kl,
    build_loss,
    build_normalize,
    build_policy,
    epoch_metrics,
    has_living,
    init_from,
    measure,
    measure_if_due,
    open_collection,
    rollout_metrics,
    team_metrics,
    update_value_norm,
    with_endings,
)
from objectives.recipes.run import GuardedStep, Run


def train(config: PPOConfig, *, resume: bool = False) -> dict[str, Any]:
    """Train, or continue the run in ``config.out``, and return its summary.

    Examples:
        >>> import tempfile
        >>> folder = tempfile.TemporaryDirectory()
        >>> config = PPOConfig(frames=64, frames_per_batch=64, trace=False, progress=False, out=folder.name)
        >>> train(config)["frames"]
        64
        >>> folder.cleanup()
    """
    with Run(config, resume=resume) as run:
        config = cast(PPOConfig, run.config)
        share = config.share_of(run.world_size)  # the sizes that fall to this process
        env = run.closing(build_env(config, num_envs=share.num_envs, device=run.device, seed=run.seed))
        actors = build_actors(share, env)  # one for each group of alike agents
        policy = build_policy(config, env, actors)
        learners = {group: Learner(share, run, env, policy, group, actor) for group, actor in actors.items()}
        collection = run.closing(open_collection(share, env, policy, run))
        normalize = build_normalize(config, env, policy, run)

        shared: dict[str, Any] = {"policy": policy}  # what a checkpoint holds once for all processes
        for group, learner in learners.items():
            prefix = f"{group}/" if len(learners) > 1 else ""
            shared |= {f"{prefix}loss": learner.loss, f"{prefix}optimizer": learner.optimizer}
        init_from(config, env, shared, normalize, resume=resume)
        run.start(config.iterations, shared=shared, per_rank={"env": collection, "normalize": normalize})
        if run.iteration == 0:
            run.summary.update(measure(config, policy, name="eval_return_before"))

        for iteration in range(run.iteration, config.iterations):
            rollout = normalize(next(collection))
            metrics = team_metrics({group: learner.learn(rollout) for group, learner in learners.items()})
            policy.version += 1

            lr = statistics.mean(learner.rate.value for learner in learners.values())
            frames = (iteration + 1) * config.frames_per_batch
            row = {"frames": frames, **rollout_metrics(rollout, run.process_group), **metrics, "lr": lr}
            run.log(with_endings(row, rollout, run.process_group) | measure_if_due(config, policy, run))

        run.save("policy.pt", policy.state_dict())
        compiling = round(sum(learner.take_steps.seconds for learner in learners.values()), 3)
        frames = config.iterations * config.frames_per_batch
        return run.finish(**measure(config, policy), frames=frames, compile_seconds=compiling)


class Learner:
    """Trains one actor: that of the single agent, or that of a group of agents."""

    def __init__(
        self, config: PPOConfig, run: Run, env: Any, policy: Any, group: str | None, actor: Any
    ) -> None:
        self.config, self.run, self.group = config, run, group
        layout = Steps() if group is None else Agents(group)
        critic = build_critic(config, env, actor, group)
        self.kl = build_kl(config)
        self.loss = build_loss(config, actor, critic, self.kl, layout, env).to(run.device)
        # The policy stores no log-probs while it acts. Scoring a whole rollout at once is cheaper.
        self.add_log_probs = nn.Sequential(
            Staleness(config, policy, actor, layout), Rescore(actor, layout=layout)
        )
        whiten = Whiten(layout=layout, process_group=run.process_group)
        self.add_advantages = nn.Sequential(build_advantage(config, self.loss), whiten)

        # With memory the buffer holds slices of a trajectory, and otherwise single steps.
        self.shape = (-1,) if config.memory is None else (-1, config.slice_steps)
        self.rows = max(config.minibatch_size // config.slice_steps, 1)  # in a minibatch
        storage = LazyTensorStorage(config.frames_per_batch // config.slice_steps, device=run.device)
        self.buffer = TensorDictReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement())

        weights = FlatParameters(self.loss)
        lr = torch.tensor(config.lr, device=run.device)  # a tensor, so that a new rate needs no new trace
        self.optimizer = torch.optim.Adam([weights.flat], lr=lr, eps=1e-5, fused=True)
        self.rate = LearningRate(config, self.optimizer)
        self.guard = GuardedStep(self.optimizer, max_grad_norm=config.max_grad_norm)
        is_traced = config.trace and run.world_size == 1  # a replay would miss DDP's hooks
        forward = self.loss if is_traced else build_forward(config, self.loss, run)
        step = make_step(forward, weights, self.guard, alone=run.world_size == 1)
        self.take_steps = trace(step, compile=config.compile) if is_traced else Untraced(step)

    def learn(self, rollout: TensorDictBase) -> dict[str, torch.Tensor]:
        """Make one update from a normalised rollout, and return the metrics of its last epoch."""
        batch = self.fill_buffer(self.add_advantages(self.add_log_probs(rollout)))
        update_value_norm(self.loss, rollout, self.run.process_group)
        if has_living(rollout, self.group):
            self.run.audit(self.loss, batch)
        self.rate.begin(self.run.iteration)

        # A trace is fastest when one call gets all epochs, but --stop-kl has to look between them.
        stop_kl, every = self.config.stop_kl, range(self.config.epochs)
        for epochs in [every] if stop_kl is None else [[epoch] for epoch in every]:
            earlier = (len(epochs) - 1) * math.ceil(len(self.buffer) / self.rows)
            outputs = self.take_steps(self.minibatches(rollout, epochs), skip_outputs=earlier)
            self.guard.check(self.loss, [batch])  # the steps themselves never wait for the device
            metrics = epoch_metrics(outputs)
            if stop_kl is not None and metrics["kl_approx"] > stop_kl:
                break

        if metrics["num_valid"] > 0:
            self.rate.adapt(metrics["kl_approx"])
            if self.kl is not None:
                self.kl.update(metrics["kl"], process_group=self.run.process_group)
        return metrics

    def fill_buffer(self, rollout: TensorDictBase) -> TensorDictBase:
        """Replace the buffer's contents with what the loss reads, and return that."""
        batch = rollout.select(*self.loss.in_keys, strict=False).reshape(self.shape)
        self.buffer.empty()
        self.buffer.extend(batch)
        return batch

    def minibatches(self, rollout: TensorDictBase, epochs: Sequence[int]) -> Iterator[TensorDictBase]:
        """Shuffle the buffer once for each epoch. Cutting that into views is cheaper than sampling each."""
        for epoch in epochs:
            if epoch > 0 and self.config.recompute_advantages:
                # The stored values stay those of the rollout, since --value-clip is measured from them.
                fresh, place = (
                    self.add_advantages(rollout.copy()),
                    () if self.group is None else (self.group,),
                )
                self.fill_buffer(
                    rollout.update(fresh.select((*place, "advantage"), (*place, "value_target")))
                )
            yield from self.buffer.sample(len(self.buffer)).exclude("index").split(self.rows)


def make_step(loss: Any, weights: FlatParameters, guard: GuardedStep, *, alone: bool) -> Callable:
    """Return the function that makes one optimiser step on a minibatch, and returns its metrics."""

    def step(minibatch: TensorDictBase) -> dict[str, torch.Tensor]:
        if alone:
            out = loss(minibatch)
            out["total"].backward()
        else:  # ranks hold different numbers of valid steps, so a mean of their means would be wrong
            out = accumulate(loss, minibatch)  # which also calls backward
        weights.take_gradients()
        grad_norm = guard.clip(out["total"])
        guard.step()
        return {**out.detach(), "grad_norm": grad_norm}

    return step
