"""Time and peak memory at ten times the batch, length, groups or heads."""

import sys
from collections.abc import Callable

import harness
import torch
from gae import rollout
from ppo_loss import setup, step
from tensordict import TensorDict, TensorDictBase

from objectives import GAE, KL, GroupAdvantage, LogProbError, TokenGAE, grpo, ppo

Work = Callable[[], object]
LIMIT = 15  # tenfold, with room for the larger size falling out of a cache


def ppo_step(rows: int, choices: int, device: torch.device) -> Work:
    actor, critic, batch = setup(rows, choices, device)
    loss = ppo(actor, critic, entropy_coef=0.01, kl=KL(0.1, estimator="exact"))
    return step(lambda: loss(batch)["total"], list(loss.parameters()))


def answers(rows: int, length: int, device: torch.device) -> TensorDictBase:
    old = -torch.rand(rows, length)
    keys = ("log_prob", "old_log_prob", "ref_log_prob", "generation_log_prob", "state_value")
    batch = TensorDict({key: old + 0.1 * torch.randn_like(old) for key in keys}, [rows])
    batch.update({"token_mask": torch.rand_like(old) < 0.5, "group_id": torch.randperm(rows) // 8})
    return batch.update({"advantage": torch.randn(rows), "next": {"reward": torch.rand(rows)}}).to(device)


def grpo_step(rows: int, length: int, device: torch.device) -> Work:
    batch, loss = answers(rows, length, device), grpo(None, kl=KL(0.1), filters=[LogProbError(1.2)])
    return step(lambda: loss(batch)["total"], [batch["log_prob"].requires_grad_()])


def run_on(module: torch.nn.Module, batch: TensorDictBase) -> Work:
    return lambda: module(batch.copy())


def main() -> bool:
    device = harness.options(harness.parser(__doc__)).device
    gae, token_gae = GAE(None, gamma=0.99, lmbda=0.95), TokenGAE(None, gamma=1.0, lmbda=0.95, kl=KL(0.1))
    cases: dict[str, Callable[[int], Work]] = {
        "ppo, batch from 1024": lambda n: ppo_step(1024 * n, 2, device),
        "ppo, heads from 3": lambda n: ppo_step(256, 3 * n - 1, device),
        "grpo, batch from 64 x 256": lambda n: grpo_step(64 * n, 256, device),
        "grpo, length from 64 x 256": lambda n: grpo_step(64, 256 * n, device),
        "GAE, length from 16 x 1024": lambda n: run_on(gae, rollout(16, 1024 * n, device, True)),
        "TokenGAE, length from 64 x 256": lambda n: run_on(token_gae, answers(64, 256 * n, device)),
        "GroupAdvantage, groups from 512": lambda n: run_on(GroupAdvantage(), answers(4096 * n, 8, device)),
    }
    met = True
    for name, make in cases.items():
        sides = {"small": make(1), "large": make(10)}
        times = harness.in_turns(sides, device, rounds=9)
        time = harness.ratio(times["large"], times["small"])
        memory = harness.peak_bytes(sides["large"], device) / harness.peak_bytes(sides["small"], device)
        met &= max(time.median, memory) <= LIMIT
        print(f"Tenfold {name:<34} time {time!s:<26} memory {memory:.1f}x", flush=True)
    return met


if __name__ == "__main__":
    sys.exit(not main())
