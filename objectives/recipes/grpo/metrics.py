"""What the run folder records about a sampled batch."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from objectives import KL
from objectives._utils.distributed import Group, sum_over


def batch_metrics(batch: TensorDictBase, step: int, kl: KL | None, process_group: Group) -> dict[str, Tensor]:
    """Means over all ranks. With a `kl`, also the mean KL per token from the old policy to the reference."""
    rewarded, chosen = batch["next", "rewarded"], batch["token_mask"]
    rewards = {
        "reward": batch["next", "reward"],
        **{f"reward_{name}": part for name, part in batch.get(("next", "rewards"), {}).items()},
        "reward_unpenalised": batch.get(("next", "reward_unpenalised"), None),
        "reward_before_refill": batch.get("reward_before_refill", None),
    }
    samples = {
        **{name: reward[~reward.isnan()] for name, reward in rewards.items() if reward is not None},
        "answer_tokens": chosen.sum(1),
        "overlong_fraction": batch["next", "overlong"],
        "policy_age": step - batch["policy_version"],
    }
    if "refills" in batch:
        samples["refills"] = batch["refills"]
    if "teacher_log_prob" in batch:
        samples["teacher_kl"] = (batch["old_log_prob"] - batch["teacher_log_prob"])[chosen]
    else:
        chosen = chosen & rewarded
    if kl is not None:
        samples["kl"] = kl(batch["old_log_prob"], batch["ref_log_prob"])[chosen]
    sums = torch.tensor([[v.sum().item(), v.numel()] for v in samples.values()], device=chosen.device)
    sums = sum_over(sums, process_group)
    metrics = {name: total / count for name, (total, count) in zip(samples, sums, strict=True)}
    metrics["num_unrewarded"] = sum_over((~rewarded).sum(), process_group)
    return metrics if kl is None else {**metrics, "kl_coef": kl.coef.clone()}
