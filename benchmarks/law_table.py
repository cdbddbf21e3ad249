"""The laws, checked on our PPO and GRPO and on TorchRL's three losses. Prints the table of docs/laws.md."""

import warnings

import torch
from ppo_loss import setup
from tensordict import TensorDict
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torchrl.modules.llm import TransformersWrapper
from torchrl.objectives import ClipPPOLoss, KLPENPPOLoss
from torchrl.objectives.llm import GRPOLoss
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from objectives import KL, ReinforcePlusPlus, Rescore, Tokens, grpo, ppo
from objectives.lm import TokenScorer
from objectives.testing import LawReport, check_laws, law_table


def on_steps() -> dict[str, LawReport]:
    actor, critic, batch = setup(12, 2, torch.device("cpu"))
    batch = batch.apply(lambda entry: entry.double() if entry.is_floating_point() else entry)
    losses = {
        "`ppo`": ppo(actor, critic, entropy_coef=0.01, kl=KL(0.1, estimator="exact")),
        "`ClipPPOLoss`": ClipPPOLoss(actor, critic, functional=False),
        "`KLPENPPOLoss`": KLPENPPOLoss(actor, critic, functional=False),
    }
    return {name: check_laws(loss.double(), batch) for name, loss in losses.items()}


def on_tokens() -> dict[str, LawReport]:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=20, **sizes)).double().eval()
    layout = Tokens(
        tokens=("tokens", "full"),
        attention_mask=("masks", "all_attention_mask"),
        token_mask=("masks", "all_assistant_mask"),
        old_log_prob=("log_probs", "full"),
        ref_log_prob=("next", "ref_log_probs", "full"),
    )
    real = torch.arange(7) < torch.tensor([[7], [4], [6], [3], [7], [5]])
    entries = {layout.tokens: torch.randint(1, 20, (6, 7)) * real, layout.attention_mask: real}
    batch = TensorDict({**entries, layout.token_mask: real & (torch.arange(7) > 1)}, [6])
    scorer = TokenScorer(model, layout=layout)
    for key in (layout.old_log_prob, layout.ref_log_prob):
        Rescore(scorer, layout=layout, into=key)(batch)[key].add_(0.2 * torch.randn(6, 7))
    batch.update({"advantage": torch.randn(6, 1, 1).double(), "group_id": torch.arange(6) % 2})
    batch[layout.reward] = torch.rand(6).double()
    kl = KL(0.1)
    advantage = ReinforcePlusPlus(baseline="mean", kl=kl, layout=layout)
    vocabulary = WordLevel({str(token): token for token in range(20)}, unk_token="0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary), pad_token="0")
    wrapper = TransformersWrapper(
        model,
        tokenizer=tokenizer,
        input_mode="tokens",
        generate=False,
        pad_output=True,
        return_log_probs=True,
    )
    peer = GRPOLoss(wrapper, masking_strategy="rlhf", kl_to_ref_coeff=0.1)
    return {
        "`grpo`": check_laws(grpo(scorer, kl=kl, layout=layout), batch, advantage=advantage),
        "`GRPOLoss`": check_laws(peer, batch, layout=layout),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    reports = on_steps() | on_tokens()
    print(law_table(reports))
    for name, report in reports.items():
        print(f"\n{name}\n{report}")
