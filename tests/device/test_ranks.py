"""Two ranks with a device each, and collectives that take no host tensor."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch.testing import assert_close

import objectives as o
from objectives.cli import main
from objectives.recipes import ppo
from objectives.recipes.ppo import MAPPOConfig
from objectives.recipes.run import load_checkpoint
from objectives_envs.multi_agent.vmas import VmasBatch
from tests.device.tools import devices
from tests.ranks import on_ranks
from tests.recipes.grpo.conftest import Folder
from tests.recipes.ppo import helpers


@pytest.fixture
def launch(device, tmp_path):
    """Joins the ranks with no backend named."""
    if len(devices(device.type)) < 2:
        pytest.skip("needs two devices")

    def run(work, *args):
        before = functools.partial(take_device, device.type)
        on_ranks(functools.partial(work, device.type, *args), tmp_path, backend=None, before=before)

    return run


def take_device(kind, rank):
    os.environ["LOCAL_RANK"] = str(rank)
    torch.accelerator.set_device_index(devices(kind)[rank].index)


def pool_host_numbers(kind, rank):
    group, rewards = dist.group.WORLD, torch.tensor([1.0, 0.0, 4.0, 2.0, 7.0])
    kl = o.KL(0.1, adapt=o.Proportional(target=1.0, horizon=10))
    kl.update(1.1 if rank else 1.2, steps=5, process_group=group)
    assert kl.coef.item() == pytest.approx(0.1 * (1 + 0.15 * 5 / 10))

    log_prob = torch.zeros(5, requires_grad=True)
    batch = TensorDict(log_prob=log_prob, old_log_prob=torch.zeros(5), advantage=rewards, batch_size=[5])
    for place in ("cpu", kind):
        out = o.accumulate(
            o.ppo(None, None), (batch[2:] if rank else batch[:2]).to(place), process_group=group
        )
        assert_close(out["total"].cpu(), -rewards.mean())


def train_grpo(kind, options, rank):
    assert main(["train", "grpo", *options, "--device", kind]) == 0


def train_vmas(kind, out, rank):
    starts, restart = [], VmasBatch._restart

    def watched(env, rows):
        restart(env, rows)
        if len(rows) == 2 and rows.all():  # a rank's share, and not the evaluation
            starts.append(tuple(env._seen.flatten().tolist()))

    VmasBatch._restart = watched
    ppo.train(helpers.tiny(out, MAPPOConfig, env="vmas:balance", env_kwargs={"max_steps": 9}, device=kind))
    both = [None, None]
    dist.all_gather_object(both, starts)
    assert len(starts) > 4 and len({*both[0], *both[1]}) == 2 * len(starts)


def test_collectives_get_tensors_where_the_backend_takes_them(launch):
    launch(pool_host_numbers)


def test_grpo_with_a_kl_penalty_runs_on_two_devices(launch, tiny, tmp_path):
    launch(train_grpo, [*tiny, "--kl-coef", "0.05", "--kl-target", "5", "--out", str(tmp_path / "run")])
    assert len(load_checkpoint(tmp_path / "run")["per_rank"]) == 2
    assert len(set(Folder(tmp_path / "run").metrics["kl_coef"])) == 3


def test_ranks_play_other_vmas_episodes_after_an_evaluation(launch, tmp_path):
    launch(train_vmas, tmp_path / "run")
