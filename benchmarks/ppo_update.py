"""A whole PPO update from a user's own loop, against TorchRL's ClipPPOLoss, eager and compiled.

An update is 80 steps on a composite action: the loss, backward, gradient clipping and Adam.
"""

import argparse
import copy
import statistics
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from unittest import mock

import harness
import torch
from ppo_loss import setup
from tensordict import TensorDictBase
from torch import nn
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.objectives import ClipPPOLoss

from objectives import compat, ppo, trace

MINIBATCHES, EPOCHS = 8, 10
OURS = ("trace", "trace-compiled", "eager", "drop-in")
EAGER, COMPILED = "TorchRL", "TorchRL, compiled"
BARS = {("trace", EAGER): 2.8, ("trace", COMPILED): 1.0, ("drop-in", EAGER): 1.0}

Step = Callable[[TensorDictBase], TensorDictBase]
Update = Callable[[Iterable[TensorDictBase]], list[TensorDictBase]]


def make_step(loss: nn.Module, *, fused: bool) -> Step:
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


def make_update(side: str, networks: list[nn.Module], *, fused: bool) -> Update:
    networks = copy.deepcopy(networks)
    if side in ("trace", "trace-compiled", "eager"):
        loss = ppo(*networks, entropy_coef=0.01)
    else:  # functional=False is TorchRL's faster mode
        kind = compat.ClipPPOLoss if side == "drop-in" else ClipPPOLoss
        loss = kind(*networks, critic_coeff=0.5, loss_critic_type="l2", functional=False)
    step = make_step(torch.compile(loss, fullgraph=True) if side == "compiled loss" else loss, fused=fused)
    if side.startswith("trace"):
        return trace(step, compile=side == "trace-compiled")
    step = torch.compile(step) if side == "compiled step" else step
    return lambda minibatches: [step(each) for each in minibatches]


def from_buffer(batch: TensorDictBase, device: torch.device) -> Callable[[], Iterator[TensorDictBase]]:
    """Fill a buffer on the device and draw the epochs from it, in the same order at every call."""
    storage, sampler = LazyTensorStorage(len(batch), device=device), SamplerWithoutReplacement()
    buffer = TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=len(batch) // MINIBATCHES)

    def epochs() -> Iterator[TensorDictBase]:
        torch.manual_seed(0)
        buffer.empty()
        buffer.extend(batch)
        return (each for _ in range(EPOCHS) for each in buffer)

    return epochs


def require_graph(update: Callable[[], object]) -> None:
    """`trace` goes without a CUDA graph where it cannot capture one, which a timing would not show."""
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        update()
    assert replay.call_count >= MINIBATCHES * EPOCHS - 2, f"only {replay.call_count} steps replayed a graph"


def compare(ours: list[str], peers: list[str], args: argparse.Namespace, *, fused: bool) -> bool:
    *networks, batch = setup(args.rows * MINIBATCHES, 2, args.device)
    views = list(batch.split(args.rows)) * EPOCHS
    minibatches = from_buffer(batch, args.device) if args.buffer else lambda: views
    compiled = ["compiled loss", "compiled step"] if COMPILED in peers else []
    sides, last, first_call = {}, {}, {}
    for name in (EAGER, *compiled, *ours):
        update, start = make_update(name, networks, fused=fused), harness.now()
        sides[name] = lambda update=update: update(list(minibatches()))
        last[name] = sides[name]()[-1].select("loss_objective", "loss_critic", "loss_entropy").to_dict()
        first_call[name] = harness.now() - start
        torch.testing.assert_close(last[name], last[EAGER], rtol=1e-3, atol=1e-4)
    if args.device.type == "cuda" and "trace-compiled" in ours:
        require_graph(sides["trace-compiled"])

    times, met = harness.in_turns(sides, args.device, rounds=args.rounds), True
    for name in ours:
        for peer in peers if name.startswith("trace") else [EAGER]:
            other = EAGER if peer == EAGER else min(compiled, key=lambda way: statistics.median(times[way]))
            work = f"PPO update, {'fused' if fused else 'default'} Adam, {name}"
            note = harness.milliseconds({side: times[side] for side in (name, other)})
            note += f"; first call {first_call[name]:.1f} s and {first_call[other]:.1f} s"
            bar = BARS.get((name, peer)) if fused and not args.buffer else None
            found = harness.ratio(times[other], times[name])
            met &= harness.report(work + ", from a buffer" * args.buffer, peer, found, bar, note)
    return met


def main() -> bool:
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--rows", type=int, default=256, help="in a minibatch")
    parser.add_argument("--ours", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--eager-peer", action="store_true", help="only, since compiling it takes a minute")
    parser.add_argument("--buffer", action="store_true", help="draw minibatches from a TorchRL replay buffer")
    args = harness.options(parser)
    warnings.filterwarnings("error", "trace ")  # that it has given up
    met = compare(args.ours, [EAGER] if args.eager_peer else [EAGER, COMPILED], args, fused=True)
    if "trace" in args.ours and not args.buffer:
        compare(["trace"], [EAGER], args, fused=False)
    return met


if __name__ == "__main__":
    sys.exit(not main())
