"""GAE from stored values, against the faster of TorchRL's two modes at each shape."""

import argparse
import statistics
import sys

import harness
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.objectives.value import GAE as TorchRLGAE

from objectives import GAE

SHAPES = [(1, 2048), (48, 200), (4096, 32), (256, 1024)]
WORST_BAR, MEAN_BAR = 2.0, 5.0


def rollout(rows: int, steps: int, device: torch.device, chained: bool) -> TensorDictBase:
    """Episodes of about 100 steps, half of them truncated."""
    done = torch.rand(rows, steps, 1) < 0.01
    after = {"done": done, "terminated": done & (torch.rand(rows, steps, 1) < 0.5)}
    after |= {key: torch.randn(rows, steps, 1) for key in ("reward", "state_value")}
    value = torch.randn(rows, steps, 1)
    if chained:  # as from a critic, whose value of the next state is that of the following step
        value[:, 1:] = torch.where(done[:, :-1], value[:, 1:], after["state_value"][:, :-1])
    return TensorDict({"state_value": value, "next": after}, [rows, steps]).to(device)


def shape(text: str) -> tuple[int, int]:
    rows, steps = text.split("x")
    return int(rows), int(steps)


def compare(args: argparse.Namespace, chained: bool) -> bool:
    kind = "a critic's values" if chained else "random values"
    modules = {"ours": GAE(None, gamma=0.99, lmbda=0.95)}
    for name, vectorized in (("vectorised", True), ("loop", False)):
        modules[name] = TorchRLGAE(
            gamma=0.99, lmbda=0.95, value_network=None, vectorized=vectorized, device=args.device
        )
    ratios, met = [], True
    for rows, steps in args.shapes:
        batch = rollout(rows, steps, args.device, chained)
        results = [
            module(batch.copy()).select("advantage", "value_target").to_dict() for module in modules.values()
        ]
        for result in results[1:]:
            torch.testing.assert_close(results[0], result, rtol=1e-3, atol=1e-3)
        sides = {name: lambda m=module, b=batch: m(b) for name, module in modules.items()}
        times = harness.in_turns(sides, args.device, rounds=9)
        faster = min(("vectorised", "loop"), key=lambda name: statistics.median(times[name]))
        ratios.append(harness.ratio(times[faster], times["ours"]))
        work = f"GAE, {kind}, {rows} x {steps}"
        met &= harness.report(
            work, f"TorchRL GAE, {faster}", ratios[-1], WORST_BAR, harness.milliseconds(times)
        )
    means = (
        statistics.geometric_mean(getattr(r, side) for r in ratios) for side in ("median", "low", "high")
    )
    return (
        harness.report(f"GAE, {kind}, geometric mean", "TorchRL GAE", harness.Ratio(*means), MEAN_BAR) and met
    )


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--shapes", nargs="+", type=shape, default=SHAPES, metavar="ROWSxSTEPS")
    options = harness.options(parser)
    sys.exit(not all([compare(options, chained=False), compare(options, chained=True)]))
