"""Forward and backward of compat.GRPOLoss against TorchRL's, through the same wrapper on ragged rows."""

import sys
import warnings
from collections.abc import Callable

import harness
import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack, set_list_to_stack
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor, nn
from torchrl.modules.llm import TransformersWrapper
from torchrl.objectives.llm import GRPOLoss
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from objectives import compat

VOCABULARY = 16_384
LENGTHS = [(24, 40), (40, 8), (16, 32), (32, 24)]  # of each prompt and response


def make_wrapper(device: torch.device) -> nn.Module:
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes)).to(device).eval()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"0": 0}, "0")), pad_token="0")
    options = {"input_mode": "tokens", "generate": False, "return_log_probs": True}
    return TransformersWrapper(model, tokenizer=tokenizer, **options)


@torch.no_grad()
def make_batch(wrapper: nn.Module, device: torch.device) -> TensorDictBase:
    rows = []
    for prompt, response in LENGTHS:
        tokens = torch.randint(1, VOCABULARY, (prompt + response,))
        parts = {"prompt": tokens[:prompt], "full": tokens}
        row = TensorDict(tokens=parts, masks={"all_attention_mask": tokens > 0}, advantage=torch.randn(1, 1))
        rows.append(row.to(device))
    batch = lazy_stack(rows)
    for row, scored in zip(
        rows, wrapper(batch.clone()).get(("log_probs", "full"), as_list=True), strict=True
    ):
        row["log_probs", "full"] = scored + 0.1 * torch.randn_like(scored)
        row["next", "ref_log_probs", "full"] = scored
    return batch


def step(loss: nn.Module, batch: TensorDictBase) -> Callable[[], Tensor]:
    def run() -> Tensor:
        out = loss(batch)
        torch.autograd.grad(out.mean(reduce=True), list(loss.parameters()))
        return out.loss_objective.detach()

    return run


def main() -> bool:
    device = harness.options(harness.parser(__doc__)).device
    wrapper, met = make_wrapper(device), []
    batch = make_batch(wrapper, device)
    # Without the entropy, both sides spend all their time in the same kernels.
    cases = [("defaults", {}, 1), ("KL, no entropy", {"entropy_bonus": False, "kl_to_ref_coeff": 0.1}, None)]
    for work, options, bar in cases:
        kinds = {"TorchRL": GRPOLoss, "ours": compat.GRPOLoss}
        sides = {name: step(kind(wrapper, **options), batch) for name, kind in kinds.items()}
        torch.testing.assert_close(sides["ours"](), sides["TorchRL"]())
        times = harness.in_turns(sides, device)
        found, note = harness.ratio(times["TorchRL"], times["ours"]), harness.milliseconds(times)
        met.append(harness.report(f"compat.GRPOLoss, {work}", "TorchRL GRPOLoss", found, bar, note))
    return all(met)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with set_list_to_stack(True):
        sys.exit(not main())
