"""Our losses and advantage modules among TorchRL's trainers, collectors and buffers."""

import pytest
import torch
from torchrl.collectors import Collector
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.objectives.value import GAE as TorchRLGAE
from torchrl.objectives.value import MultiAgentGAE
from torchrl.record.loggers import CSVLogger
from torchrl.trainers import Trainer
from torchrl.trainers.algorithms import PPOTrainer

import objectives as o
from objectives.compat import AdaptKL, ClipPPOLoss
from objectives.recipes.ppo import make_actor, make_critic
from objectives_envs import Golf, make_env
from tests.actors import build
from tests.tools import close, same

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"frame_skip": 1, "progress_bar": False, "total_frames": 240}


def pipeline(env=None, **options):
    env = env or Golf(4)
    actor, critic = make_actor(env), make_critic(env)
    return actor, critic, Collector(env, actor, frames_per_batch=80, total_frames=240, **options)


def gae(critic, **options):
    return o.GAE(critic, gamma=0.875, lmbda=0.75, **options)


def all_moved(loss, before):
    return all(not torch.equal(weight, old) for weight, old in zip(loss.parameters(), before, strict=True))


@pytest.mark.parametrize(("env", "our_gae"), [("golf", True), ("golf", False), ("CartPole-v1", True)])
def test_ppo_trainer_trains_logs_and_adapts_the_kl_once_per_rollout(env, our_gae, tmp_path):
    actor, critic, collector = pipeline(make_env(env, num_envs=4))
    kl = o.KL(0.2, estimator="exact", adapt=o.Band(1e-12))
    loss = o.ppo(actor, critic, entropy_coef=0.01, kl=kl)
    before = [weight.clone() for weight in loss.parameters()]
    trainer = PPOTrainer(
        collector=collector,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        optim_steps_per_batch=None,
        num_epochs=2,
        # The last minibatch is short.
        replay_buffer=TensorDictReplayBuffer(
            storage=LazyTensorStorage(80), sampler=SamplerWithoutReplacement(), batch_size=32
        ),
        gae=gae(critic) if our_gae else None,
        logger=CSVLogger("run", tmp_path),
        log_interval=1,
        log_actions=env != "golf",  # the trainer's own logging takes one action tensor
        **QUIET,
    )
    AdaptKL(kl).register(trainer)
    trainer.train()
    assert all_moved(loss, before)
    close(kl.coef, 0.2 * 1.5**3)
    assert list(tmp_path.rglob("*clip_fraction.csv"))


@pytest.mark.parametrize("make", [o.ppo, ClipPPOLoss])
def test_the_plain_trainer_takes_a_composite_actor_and_gae_as_postproc(make):
    env = Golf(4)
    actor, critic = make_actor(env), make_critic(env)
    collector = Collector(
        env,
        actor,
        frames_per_batch=80,
        total_frames=240,
        postproc=torch.nn.Sequential(gae(critic), o.Whiten()),
    )
    loss, seen = make(actor, critic), []
    before = [weight.clone() for weight in loss.parameters()]
    trainer = Trainer(
        collector=collector,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        optim_steps_per_batch=2,
        **QUIET,
    )
    trainer.register_op("batch_process", lambda batch: seen.append(batch["advantage"].std()) or batch)
    trainer.train()
    assert all_moved(loss, before)
    close(torch.stack(seen), [1, 1, 1])


def test_split_trajs_gives_the_loss_of_the_unsplit_rollout():
    outs = []
    for split in (False, True):
        torch.manual_seed(0)
        actor, critic, collector = pipeline(split_trajs=split)
        rollout = o.Whiten()(gae(critic)(next(iter(collector))))
        assert (("collector", "mask") in rollout.keys(True)) == split
        outs.append(o.ppo(actor, critic, entropy_coef=0.1, kl=o.KL(0.1, estimator="exact"))(rollout))
    same(*outs, 1e-5)


@pytest.mark.parametrize("shifted", [False, True])
def test_torchrls_gae_can_stand_in_for_ours(shifted):
    actor, critic, collector = pipeline()
    rollout, loss = next(iter(collector)), o.ppo(actor, critic)
    theirs = TorchRLGAE(gamma=0.875, lmbda=0.75, value_network=critic, shifted=shifted)(rollout.clone())
    if shifted:  # it leaves out the steps that it has no room to value
        rollout["collector", "mask"] = theirs["shifted_valid"]
    same(loss(theirs), loss(gae(critic)(rollout)), 1e-4)


def test_torchrls_multi_agent_gae_can_stand_in_for_ours():
    actor, critic, collector = pipeline(make_env("vmas:balance", num_envs=4))
    rollout, loss = next(iter(collector)), o.mappo(actor, critic)
    peer = MultiAgentGAE(gamma=0.875, lmbda=0.75, value_network=critic, deactivate_vmap=True)
    peer.set_keys(value=critic.out_keys[0], reward=("agents", "reward"))
    same(loss(peer(rollout.clone())), loss(gae(critic, layout=o.Agents())(rollout)), 1e-3)


@pytest.mark.parametrize(
    "options", [{}, {"output_layout": "batch_time"}, {"pad_output": True, "strict_length": False}]
)
def test_slices_from_a_memory_mapped_buffer(options, tmp_path):
    actor, critic, collector = pipeline()
    sampler = SliceSampler(slice_len=6, traj_key=("collector", "traj_ids"), **options)
    buffer = TensorDictReplayBuffer(
        storage=LazyMemmapStorage(80, scratch_dir=tmp_path), sampler=sampler, batch_size=48
    )
    buffer.extend(next(iter(collector)).reshape(-1))
    batch, loss = gae(critic)(buffer.sample()), o.ppo(actor, critic)
    assert o.audit(loss, batch).ok
    out = loss(batch)
    real = batch.get(("collector", "mask"), torch.ones(batch.shape, dtype=torch.bool)).reshape(-1)
    kept = real & ~batch["next", "mask_sample"].reshape(-1)
    same(out["loss_objective"], -batch["advantage"].reshape(-1)[kept].mean(), 1e-5)


def test_a_prioritized_buffer_gets_priorities_and_its_weights_are_used():
    try:
        buffer = TensorDictPrioritizedReplayBuffer(
            alpha=1.0, beta=1.0, storage=LazyTensorStorage(11), batch_size=64
        )
    except (RuntimeError, ImportError, NameError):
        pytest.skip("TorchRL's C++ extension does not load with this torch")
    setup = build("categorical", drift=0, dtype=torch.float32)
    setup.batch["index"] = buffer.extend(setup.batch)
    buffer.update_tensordict_priority(o.TDError(setup.critic)(setup.batch))
    batch, error = buffer.sample(), setup.batch["td_error"]
    weights = error.min() / error[batch["index"]]
    same(o.ppo(setup.actor, None)(batch)["total"], -(weights * batch["advantage"][:, 0]).mean(), 1e-4)
