"""Token log-probs from hidden states, forward and backward: `score_tokens` against TRL's two ways.

verl's fused head is a further peer if it imports. verl pins an older tensordict, so no extra brings it:
pip install omegaconf ray && pip install --no-deps verl
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass

import harness
import torch
from torch import Tensor
from trl.kernels import ChunkedLogProbFunction
from trl.trainer.utils import selective_log_softmax

from objectives.functional.products import has_bfloat16_units
from objectives.lm import score_tokens

try:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO
except ImportError:
    FusedLinearForPPO = None

SIZES = {"small": (256, 576, 49_152), "large": (1024, 2048, 151_936)}  # length, hidden size, vocabulary
OURS, WHOLE, FUSED, VERL = "ours", "TRL selective_log_softmax", "TRL fused head", "verl fused head"
Scorer = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def ours(hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    return score_tokens(hidden, weight, tokens, mask=mask).log_prob


def whole_logits(hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    return selective_log_softmax(hidden @ weight.T, tokens, row_mask=mask)


def fused_head(hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    """TRL's chunk size, on the valid positions only. TRL itself skips the others only where Triton runs."""
    log_prob = ChunkedLogProbFunction.apply(
        hidden[mask], weight, None, tokens[mask], 1.0, 32_768, None, 1.0, ()
    )[0]
    return log_prob.new_zeros(mask.shape).masked_scatter(mask, log_prob)


def verl_head(hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    """Also on the valid positions only. It always computes the entropy too."""
    log_prob, _ = FusedLinearForPPO()(hidden[mask], weight, tokens[mask])
    return log_prob.new_zeros(mask.shape).masked_scatter(mask, log_prob)


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype
    valid: float
    speed_bar: float | None = None
    memory_bar: float | None = None

    def __str__(self) -> str:
        return f"token log-probs, {str(self.dtype).removeprefix('torch.')}, {self.valid:.0%} valid"


CASES = [
    Case(torch.float32, 0.45, 1.7, 4),
    Case(torch.float32, 1.0),
    Case(torch.bfloat16, 0.45, 2, 4),
    Case(torch.bfloat16, 1.0, 1, 4),
]


def work(
    scorer: Scorer, case: Case, args: argparse.Namespace, dtype: torch.dtype
) -> Callable[[], list[Tensor]]:
    """A call that returns the log-probs and both gradients, from the same numbers in any `dtype`."""
    torch.manual_seed(0)
    length, width, vocabulary = SIZES[args.size]
    shape, device = (args.rows, length), args.device
    hidden = torch.randn(*shape, width, device=device)
    weight = 2.4 / width**0.5 * torch.randn(vocabulary, width, device=device)
    hidden, weight = (x.to(case.dtype).to(dtype).requires_grad_() for x in (hidden, weight))
    tokens = torch.randint(vocabulary, shape, device=device)
    advantage = torch.randn(shape[0], 1, device=device)
    mask = torch.rand(shape, device=device) < case.valid

    def call() -> list[Tensor]:
        log_prob = scorer(hidden, weight, tokens, mask)
        return [log_prob.detach(), *torch.autograd.grad((advantage * log_prob).sum(), (hidden, weight))]

    return call


def distances(found: list[Tensor], exact: list[Tensor]) -> Tensor:
    return torch.stack([(x - y).norm() / y.norm() for x, y in zip(found, exact, strict=True)])


def compare(case: Case, args: argparse.Namespace) -> bool:
    peers = {WHOLE: whole_logits, FUSED: fused_head} | ({VERL: verl_head} if FusedLinearForPPO else {})
    sides = {name: work(scorer, case, args, case.dtype) for name, scorer in {OURS: ours, **peers}.items()}
    exact = work(ours, case, args, torch.float64 if args.size == "small" else torch.float32)()
    errors = {name: distances(call(), exact) for name, call in sides.items()}
    assert max(error.max() for error in errors.values()) < (1e-4 if case.dtype is torch.float32 else 0.1)
    peaks = {name: harness.peak_bytes(call, args.device) for name, call in sides.items()}
    times = harness.in_turns(sides, args.device, rounds=args.rounds)

    met = True
    for peer in peers:
        has_bar = peer == WHOLE or (peer == VERL and case.dtype is torch.float32)
        speed_bar, memory_bar = (case.speed_bar, case.memory_bar) if has_bar else (None, None)
        note = harness.milliseconds({OURS: times[OURS], "peer": times[peer]})
        met &= harness.report(str(case), peer, harness.ratio(times[peer], times[OURS]), speed_bar, note)
        note = f"ours {peaks[OURS] / 1e6:.0f} MB, peer {peaks[peer] / 1e6:.0f} MB"
        memory = harness.ratio([peaks[peer]], [peaks[OURS]])
        met &= harness.report(f"{case}, memory", peer, memory, memory_bar, note)
        if case.dtype is not torch.float32:
            note = "log-probs and gradients: " + "; ".join(
                f"{name} " + ", ".join(f"{error:.1e}" for error in errors[side])
                for name, side in (("ours", OURS), ("peer", peer))
            )
            nearer = harness.ratio([float((errors[peer] / errors[OURS]).min())], [1.0])
            met &= harness.report(f"{case}, error", peer, nearer, 1 if has_bar else None, note)
    return met


def main() -> bool:
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--size", choices=SIZES, default="small")
    args = harness.options(parser)
    cases = CASES
    if args.device.type == "cpu" and not has_bfloat16_units():
        print("bfloat16 is left out: this processor has no units for it.")
        cases = [case for case in CASES if case.dtype is not torch.bfloat16]
    met = [compare(case, args) for case in cases]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
