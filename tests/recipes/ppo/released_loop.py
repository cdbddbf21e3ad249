"""The loop of version 0.1, as users have copied it. Never edit it."""

from typing import Any

import torch
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

from objectives import GAE, Agents, Rescore, Steps, Whiten
from objectives.networks import make_actor, make_critic
from objectives.networks.specs import has_agents
from objectives.recipes.ppo import parts
from objectives.recipes.ppo.collection import open_collection
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.ppo.evaluation import measure
from objectives.recipes.ppo.flat import FlatParameters
from objectives.recipes.ppo.metrics import rollout_metrics
from objectives.recipes.ppo.staleness import Staleness
from objectives.recipes.ppo.update import Update
from objectives.recipes.run import Run


def train(config: PPOConfig, *, resume: bool = False) -> dict[str, Any]:
    """Train, or continue the run in ``config.out``, and return its summary."""
    with Run(config, resume=resume) as run:
        share = config.share_of(run.world_size)
        env = run.closing(parts.build_env(config, num_envs=share.num_envs, device=run.device, seed=run.seed))
        layout = Agents() if has_agents(env) else Steps()

        actor = make_actor(env, hidden=config.hidden, tanh=config.tanh, bf16=config.bf16)
        critic = make_critic(env, hidden=config.hidden, central=config.recipe == "mappo", bf16=config.bf16)
        kl = parts.build_kl(config)
        loss = parts.build_loss(config, actor, critic, kl, layout).to(run.device)
        lr = torch.tensor(config.lr, device=run.device)  # a tensor, so that a captured update sees it change
        weights = FlatParameters(loss)
        optimizer = torch.optim.Adam([weights.flat], lr=lr, eps=1e-5, fused=True)
        update = Update(share, loss, weights, optimizer, run)

        policy = parts.build_policy(config, env, actor)
        collection = run.closing(open_collection(share, env, policy, run))
        normalize = parts.build_normalize(config, env, policy, run)
        prepare = torch.nn.Sequential(
            Staleness(config, policy, actor, layout),
            normalize,
            Rescore(actor, layout=layout),  # the first ratio is 1, even where a tanh saturates
            GAE(critic, gamma=config.gamma, lmbda=config.gae_lambda, layout=layout),
            Whiten(layout=layout, process_group=run.process_group),
        )
        storage = LazyTensorStorage(share.frames_per_batch, device=run.device)
        buffer = TensorDictReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement())

        shared = {"policy": policy, "loss": loss, "optimizer": optimizer}
        run.start(config.iterations, shared=shared, per_rank={"env": collection, "normalize": normalize})
        if run.iteration == 0:
            run.summary.update(measure(config, policy, name="eval_return_before"))

        for iteration in range(run.iteration, config.iterations):
            rollout = prepare(next(collection))
            buffer.empty()
            buffer.extend(rollout.select(*loss.in_keys, strict=False).reshape(-1))
            run.audit(loss, buffer[:])

            remaining = 1 - iteration / config.iterations if config.anneal_lr else 1
            lr = optimizer.param_groups[0]["lr"].fill_(config.lr * remaining)
            metrics = update(buffer)
            if kl is not None:
                kl.update(metrics["kl"], process_group=run.process_group)
            policy.version += 1

            frames = (iteration + 1) * config.frames_per_batch
            run.log({"frames": frames, **rollout_metrics(rollout, run.process_group), **metrics, "lr": lr})

        run.save("policy.pt", policy.state_dict())
        frames, compiling = config.iterations * config.frames_per_batch, round(update.compile_seconds, 3)
        return run.finish(**measure(config, policy), frames=frames, compile_seconds=compiling)
