"""PPO in Stable-Baselines3 and in stock TorchRL, and the checks that they compute what we do."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from tensordict import TensorDict
from torchrl import objectives as stock
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import DoubleToFloat, GymWrapper, TransformedEnv
from torchrl.modules import IndependentNormal

from objectives import GAE, Rescore, Whiten, ppo
from objectives.networks import make_actor, make_critic
from objectives.recipes.ppo import PPOConfig
from objectives.recipes.run import GuardedStep
from objectives_envs import make_env


class Trainer(NamedTuple):
    iterate: Callable[[], object]  # collects one batch and learns from it
    act: Callable[[np.ndarray], np.ndarray]  # samples the actions for a batch of raw observations


class Pool(VecEnv):
    """EnvPool's batch for Stable-Baselines3. As in ours, a copy is reset as soon as it has ended."""

    def __init__(self, config: PPOConfig) -> None:
        import envpool

        options = {"num_envs": config.num_envs, "seed": config.seed, **json.loads(config.env_kwargs or "{}")}
        self.pool = envpool.make_gymnasium(config.env.removeprefix("envpool:"), **options)
        super().__init__(config.num_envs, self.pool.single_observation_space, self.pool.single_action_space)

    def reset(self) -> np.ndarray:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, ended, cut, _ = self.pool.step(self.actions)
        over, infos = ended | cut, [{} for _ in range(self.num_envs)]
        if len(rows := over.nonzero()[0]):
            for row in rows:
                last = observations[row].copy()
                infos[row] = {"terminal_observation": last, "TimeLimit.truncated": not ended[row]}
            firsts, info = self.pool.reset(rows)
            observations[info["env_id"]] = firsts
        return observations, rewards, over, infos

    def get_attr(self, *_: Any) -> list[None]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr  # training needs none of them


def build_baselines(kind: type, config: PPOConfig, *, normalize: bool = False, **changes: int) -> Any:
    """The PPO of Stable-Baselines3 or of SBX, with the settings of `config`. It steps in one process."""
    assert config.activation == "tanh" and not config.anneal_lr
    is_pool = config.env.startswith("envpool:")
    env = Pool(config) if is_pool else make_vec_env(config.env, config.num_envs, seed=config.seed)
    model = kind(
        "MlpPolicy",
        VecNormalize(env, gamma=config.gamma) if normalize else env,
        n_steps=config.frames_per_batch // config.num_envs,
        learning_rate=config.lr,
        gamma=config.gamma,
        gae_lambda=config.gae_lambda,
        clip_range=config.clip,
        ent_coef=config.entropy_coef,
        vf_coef=config.value_coef,
        max_grad_norm=config.max_grad_norm,
        policy_kwargs={"net_arch": list(config.hidden), "log_std_init": math.log(config.init_std)},
        seed=config.seed,
        device=config.device,
        **{"batch_size": config.minibatch_size, "n_epochs": config.epochs} | changes,
    )
    model.set_logger(Logger(None, []))  # or each call of `learn` would make a folder
    return model


def baselines_trainer(model: Any) -> Trainer:
    def act(observations: np.ndarray) -> np.ndarray:
        normalizer = model.get_vec_normalize_env()
        return model.predict(observations if normalizer is None else normalizer.normalize_obs(observations))[
            0
        ]

    return Trainer(lambda: model.learn(model.n_steps * model.n_envs, reset_num_timesteps=False), act)


def sb3_trainer(config: PPOConfig, *, normalize: bool = False) -> Trainer:
    return baselines_trainer(build_baselines(PPO, config, normalize=normalize))


def check_sb3(config: PPOConfig) -> None:
    """From its weights and its rollout, three whole-batch steps of ours end at its new weights."""
    model = build_baselines(PPO, config, batch_size=config.frames_per_batch, n_epochs=3)
    env = make_env(config.env)
    actor, critic, theirs = make_actor(env), make_critic(env), model.policy
    head = actor[0].heads[0]
    pairs = [(actor[0].trunk, theirs.mlp_extractor.policy_net), (head.layer, theirs.action_net)]
    pairs += [(critic.trunk, theirs.mlp_extractor.value_net), (critic.layer, theirs.value_net)]
    weights = [pair for a, b in pairs for pair in zip(a.parameters(), b.parameters(), strict=True)]
    weights += [(head.log_scale, theirs.log_std)] if hasattr(head, "log_scale") else []
    for mine, other in weights:
        mine.data.copy_(other)

    model.learn(config.frames_per_batch)
    stored = model.rollout_buffer  # flattened by now
    batch = TensorDict(
        observation=torch.as_tensor(stored.observations).float(),
        action=torch.as_tensor(stored.actions).squeeze(-1).to(env.action_spec.dtype),
        advantage=torch.as_tensor(stored.advantages),
        value_target=torch.as_tensor(stored.returns),
        batch_size=[config.frames_per_batch],
    )
    batch, loss = Whiten()(Rescore(actor)(batch)), ppo(actor, critic)
    assert len(weights) == len(list(loss.parameters()))
    adam = torch.optim.Adam(loss.parameters(), lr=config.lr, eps=1e-5, fused=True)
    guard = GuardedStep(adam, max_grad_norm=config.max_grad_norm)
    for _ in range(3):
        total = loss(batch)["total"]
        total.backward()
        guard.clip(total)
        guard.step()
    for mine, other in weights:  # a step moves a weight by about the learning rate
        torch.testing.assert_close(mine, other.cpu(), atol=config.lr / 20, rtol=0)


def torchrl_iteration(config: PPOConfig) -> Callable[[], object]:
    """The usual TorchRL loop, on its fastest correct vector environment. It checks its first batch."""
    same_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    copies = gymnasium.make_vec(config.env, config.num_envs, "sync", vector_kwargs=same_step)
    env = TransformedEnv(GymWrapper(copies, categorical_action_encoding=True), DoubleToFloat())
    specs = make_env(config.env, device=config.device)
    actor, critic = make_actor(specs), make_critic(specs)
    if hasattr(actor[0].heads[0], "log_scale"):  # ClipPPOLoss needs a log-prob that is summed over features
        actor[-1].distribution_class = IndependentNormal
    advantage = stock.value.GAE(
        gamma=config.gamma, lmbda=config.gae_lambda, value_network=critic, device=config.device
    )
    loss = stock.ClipPPOLoss(
        actor, critic, entropy_bonus=False, critic_coeff=0.5, loss_critic_type="l2", functional=False
    )
    optimizer = torch.optim.Adam(loss.parameters(), lr=config.lr, eps=1e-5, fused=True)
    storage = LazyTensorStorage(config.frames_per_batch, device=config.device)
    buffer = TensorDictReplayBuffer(
        storage=storage, sampler=SamplerWithoutReplacement(), batch_size=config.minibatch_size
    )
    devices = {"policy_device": config.device, "storing_device": config.device}
    rollouts = iter(
        Collector(
            env,
            actor,
            frames_per_batch=config.frames_per_batch,
            auto_register_policy_transforms=False,
            **devices,
        )
    )

    first = next(rollouts)
    ours = ppo(actor, critic)(GAE(critic, gamma=config.gamma, lmbda=config.gae_lambda)(first.clone()))
    theirs = loss(advantage(first).reshape(-1))
    for name in ("loss_objective", "loss_critic"):
        torch.testing.assert_close(ours[name], theirs[name], rtol=1e-3, atol=1e-4)

    def iteration() -> None:
        with torch.no_grad():
            buffer.extend(advantage(next(rollouts)).reshape(-1))
        for _ in range(config.epochs):
            for minibatch in buffer:
                out = loss(minibatch)
                (out["loss_objective"] + out["loss_critic"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), config.max_grad_norm)
                optimizer.step()
                optimizer.zero_grad()

    return iteration
