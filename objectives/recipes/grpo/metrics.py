"""What the run folder records about a sampled batch."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives import KL
from objectives._utils.distributed import Group, sum_over


def batch_metrics(batch: TensorDictBase, step: int, kl: KL | None, process_group: Group) -> dict[str, Tensor]:
    """Means over all ranks. With a `kl`, also the mean KL per token from the old policy to the reference."""
    rewarded, chosen = batch["next", "rewarded"], batch["token_mask"]
    samples = {
        "reward": batch["next", "reward"][rewarded],
        "answer_tokens": chosen.sum(1),
        "overlong_fraction": batch["next", "overlong"],
        "policy_age": step - batch["policy_version"],
    }
    for name, part in batch.get(("next", "rewards"), {}).items():
        samples[f"reward_{name}"] = part[~part.isnan()]
    if "refills" in batch:
        first = batch["reward_before_refill"]
        samples |= {"reward_before_refill": first[~first.isnan()], "refills": batch["refills"]}
    if kl is not None:
        samples["kl"] = kl(batch["old_log_prob"], batch["ref_log_prob"])[chosen & rewarded]
    sums = torch.tensor([[v.sum().item(), v.numel()] for v in samples.values()], device=chosen.device)
    sums = sum_over(sums, process_group)
    metrics = {name: total / count for name, (total, count) in zip(samples, sums, strict=True)}
    metrics["num_unrewarded"] = (sums[1, 1] - sums[0, 1]).long()
    return metrics if kl is None else {**metrics, "kl_coef": kl.coef.clone()}
