"""The PPO recipe, from top to bottom. Copy this file to change it."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

from objectives import Agents, Rescore, Steps, Whiten
from objectives.networks import make_actor, make_critic
from objectives.networks.specs import has_living
from objectives.recipes.ppo import parts
from objectives.recipes.ppo.collection import open_collection
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.ppo.evaluation import measure
from objectives.recipes.ppo.flat import FlatParameters
from objectives.recipes.ppo.metrics import rollout_metrics, team_metrics
from objectives.recipes.ppo.staleness import Staleness
from objectives.recipes.ppo.starting import init_from
from objectives.recipes.ppo.update import Update
from objectives.recipes.run import Run


def train(config: PPOConfig, *, resume: bool = False) -> dict[str, Any]:
    """Train, or continue the run in ``config.out``, and return its summary.

    >>> import tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> config = PPOConfig(frames=64, frames_per_batch=64, trace=False, progress=False, out=folder.name)
    >>> train(config)["frames"]
    64
    >>> folder.cleanup()
    """
    with Run(config, resume=resume) as run:
        share = config.share_of(run.world_size)
        env = run.closing(parts.build_env(config, num_envs=share.num_envs, device=run.device, seed=run.seed))
        actors = parts.build_actors(config, env, make_actor)  # one for each group of alike agents
        policy = parts.build_policy(config, env, *actors.values())
        learners = {group: Learner(share, run, env, policy, group, actor) for group, actor in actors.items()}
        collection = run.closing(open_collection(share, env, policy, run))
        normalize = parts.build_normalize(config, env, policy, run)

        shared: dict[str, Any] = {"policy": policy}
        for group, learner in learners.items():
            prefix = f"{group}/" if len(learners) > 1 else ""
            shared |= {f"{prefix}loss": learner.loss, f"{prefix}optimizer": learner.optimizer}
        init_from(config, env, shared, normalize, resume=resume)
        run.start(config.iterations, shared=shared, per_rank={"env": collection, "normalize": normalize})
        if run.iteration == 0:
            run.summary.update(measure(config, policy, name="eval_return_before"))

        for iteration in range(run.iteration, config.iterations):
            rollout = normalize(next(collection))
            lr = config.lr * (1 - iteration / config.iterations if config.anneal_lr else 1)
            metrics = team_metrics({group: learner.learn(rollout, lr) for group, learner in learners.items()})
            policy.version += 1

            frames = (iteration + 1) * config.frames_per_batch
            run.log({"frames": frames, **rollout_metrics(rollout, run.process_group), **metrics, "lr": lr})

        run.save("policy.pt", policy.state_dict())
        compiling = round(sum(learner.update.compile_seconds for learner in learners.values()), 3)
        frames = config.iterations * config.frames_per_batch
        return run.finish(**measure(config, policy), frames=frames, compile_seconds=compiling)


class Learner:
    """Trains one actor: the lone agent's, or that of a group of agents."""

    def __init__(
        self, config: PPOConfig, run: Run, env: Any, policy: Any, group: str | None, actor: Any
    ) -> None:
        layout = Steps() if group is None else Agents(group)
        central = config.recipe == "mappo"
        critic = make_critic(
            env, hidden=config.hidden, central=central, bf16=config.bf16, actor=actor, group=group
        )
        self.run, self.group, self.kl = run, group, parts.build_kl(config)
        self.loss = parts.build_loss(config, actor, critic, self.kl, layout).to(run.device)

        weights = FlatParameters(self.loss)
        lr = torch.tensor(config.lr, device=run.device)  # a tensor, so that a traced update sees it change
        self.optimizer = torch.optim.Adam([weights.flat], lr=lr, eps=1e-5, fused=True)
        self.update = Update(config, self.loss, weights, self.optimizer, run)

        self.prepare = torch.nn.Sequential(
            Staleness(config, policy, actor, layout),
            Rescore(actor, layout=layout),  # the first ratio is 1, even where a tanh saturates
            parts.build_advantage(config, self.loss, run),
            Whiten(layout=layout, process_group=run.process_group),
        )
        # With memory the buffer holds slices of a trajectory, and otherwise single steps.
        self.shape = (-1,) if config.memory is None else (-1, config.slice_steps)
        storage = LazyTensorStorage(config.frames_per_batch // config.slice_steps, device=run.device)
        self.buffer = TensorDictReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement())

    def learn(self, rollout: TensorDictBase, lr: float) -> dict[str, torch.Tensor]:
        """One update from a normalised rollout. Returns the metrics of its last epoch."""
        self.buffer.empty()
        self.buffer.extend(self.prepare(rollout).select(*self.loss.in_keys, strict=False).reshape(self.shape))
        if has_living(rollout, self.group):
            self.run.audit(self.loss, self.buffer[:])

        self.optimizer.param_groups[0]["lr"].fill_(lr)
        metrics = self.update(self.buffer)
        if self.kl is not None and metrics["num_valid"] > 0:  # of all ranks
            self.kl.update(metrics["kl"], process_group=self.run.process_group)
        return metrics
