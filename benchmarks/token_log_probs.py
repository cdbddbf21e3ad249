"""Token log-probs from hidden states, forward and backward: `score_tokens` against TRL's two ways.

verl's fused head is a further peer if it imports. verl pins an older tensordict, so no extra brings it:
pip install omegaconf ray && pip install --no-deps verl
"""

import sys
from collections.abc import Callable

import harness
import torch
from torch import Tensor
from trl.kernels import ChunkedLogProbFunction
from trl.trainer.utils import selective_log_softmax

from objectives.lm import score_tokens

try:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO
except ImportError:
    FusedLinearForPPO = None

ROWS, LENGTH, HIDDEN, VOCABULARY = 8, 256, 576, 49_152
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


def work(scorer: Scorer, valid: float, device: torch.device) -> Callable[[], list[Tensor]]:
    """A call that returns the log-probs and both gradients, on the same input for every scorer."""
    torch.manual_seed(0)
    hidden = torch.randn(ROWS, LENGTH, HIDDEN, device=device, requires_grad=True)
    weight = (0.1 * torch.randn(VOCABULARY, HIDDEN, device=device)).requires_grad_()
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH), device=device)
    advantage = torch.randn(ROWS, 1, device=device)
    mask = torch.rand(ROWS, LENGTH, device=device) < valid

    def call() -> list[Tensor]:
        log_prob = scorer(hidden, weight, tokens, mask)
        return [log_prob.detach(), *torch.autograd.grad((advantage * log_prob).sum(), (hidden, weight))]

    return call


def compare(valid: float, device: torch.device, rounds: int, *, has_bar: bool) -> bool:
    peers = {WHOLE: whole_logits, FUSED: fused_head} | ({VERL: verl_head} if FusedLinearForPPO else {})
    sides = {name: work(scorer, valid, device) for name, scorer in {OURS: ours, **peers}.items()}
    expected = sides[OURS]()
    for peer in peers:
        torch.testing.assert_close(sides[peer](), expected, rtol=1e-3, atol=1e-4)
    peaks = {name: harness.peak_bytes(call, device) for name, call in sides.items()}
    times = harness.in_turns(sides, device, rounds=rounds)

    met, title = True, f"token log-probs, {valid:.0%} valid"
    for peer in peers:
        speed_bar, memory_bar = (1.7, 4) if has_bar and peer != FUSED else (None, None)
        note = harness.milliseconds({OURS: times[OURS], "peer": times[peer]})
        met &= harness.report(title, peer, harness.ratio(times[peer], times[OURS]), speed_bar, note)
        note = f"ours {peaks[OURS] / 1e6:.0f} MB, peer {peaks[peer] / 1e6:.0f} MB"
        memory = harness.ratio([peaks[peer]], [peaks[OURS]])
        met &= harness.report(f"{title}, peak memory", peer, memory, memory_bar, note)
    return met


def main() -> bool:
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = harness.options(parser)
    met = compare(0.45, args.device, args.rounds, has_bar=True)
    return compare(1.0, args.device, args.rounds, has_bar=False) and met


if __name__ == "__main__":
    sys.exit(not main())
