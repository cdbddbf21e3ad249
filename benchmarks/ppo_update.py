"""A whole PPO update from a user's own loop, traced and eager, against TorchRL's ClipPPOLoss.

An update is 80 steps on a composite action: the loss, backward, gradient clipping and Adam.
"""

import copy
from collections.abc import Callable
from typing import Any

import harness
import torch
from ppo_loss import setup
from tensordict import TensorDictBase
from torch import nn
from torchrl.objectives import ClipPPOLoss

from objectives import ppo, trace

ROWS, MINIBATCHES, EPOCHS = 256, 8, 10


def make_step(loss: nn.Module, *, fused: bool) -> Callable[[TensorDictBase], Any]:
    weights = list(loss.parameters())
    optimizer = torch.optim.Adam(weights, lr=1e-5, eps=1e-5, fused=fused or None)

    def step(minibatch: TensorDictBase) -> TensorDictBase:
        out = loss(minibatch)
        optimizer.zero_grad()
        (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
        nn.utils.clip_grad_norm_(weights, 0.5)
        optimizer.step()
        return out.detach()

    return step


def compare(device: torch.device, rounds: int, *, fused: bool) -> None:
    *networks, batch = setup(ROWS * MINIBATCHES, 2, device)
    minibatches = list(batch.split(ROWS)) * EPOCHS
    stock = ClipPPOLoss(*copy.deepcopy(networks), critic_coeff=0.5, loss_critic_type="l2", functional=False)
    ours = [ppo(*copy.deepcopy(networks), entropy_coef=0.01) for _ in range(2)]
    theirs, eager, traced = (make_step(loss, fused=fused) for loss in (stock, *ours))
    update = trace(traced)
    sides = {
        "TorchRL": lambda: [theirs(each) for each in minibatches],
        "eager": lambda: [eager(each) for each in minibatches],
        "traced": lambda: update(minibatches),
    }
    last = {
        name: side()[-1].select("loss_objective", "loss_critic").to_dict() for name, side in sides.items()
    }
    for name in ("eager", "traced"):
        torch.testing.assert_close(last[name], last["TorchRL"], rtol=1e-3, atol=1e-4)
    times = harness.in_turns(sides, device, rounds=rounds)
    for name in ("eager", "traced"):
        work = f"PPO update, {'fused' if fused else 'default'} Adam, {name}"
        found = harness.ratio(times["TorchRL"], times[name])
        harness.report(work, "TorchRL ClipPPOLoss", found, note=harness.milliseconds(times))


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    args = harness.options(parser)
    for fused in (True, False):
        compare(args.device, args.rounds, fused=fused)
