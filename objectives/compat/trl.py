"""TRL's GRPO trainer with an `Objective` as its loss. No other file touches TRL's private names."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from objectives._utils.distributed import Group, sum_over
from objectives._utils.extras import require
from objectives.batch.layout import Tokens
from objectives.compat._adapters import check_objective, terms_of
from objectives.compat._trl_settings import check_settings, warn_of_replaced
from objectives.loss.objective import Objective
from objectives.loss.reduction import Totals
from objectives.terms import KLTerm

__all__ = ["GRPOTrainer"]

trl = require("trl", "trl")

_ROWS_KEPT = "share_of_rows_kept"
_ADAPTED = "kl_coefs.json"


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[name-defined]
    """TRL's `GRPOTrainer` with `objective` in place of its loss. TRL still samples, rewards and scores.

    The objective's outputs are logged under their own names. Some settings in `args` add a part to TRL's
    loss, such as `beta` or the vLLM correction. They are refused unless the objective has that part too.

    Args:
        objective: A loss with the layout `Tokens()` and no actor, such as `dapo(None)`. You can replace it
            later by assigning to `trainer.objective`. All other arguments are TRL's.

    Examples:
        >>> from objectives import gspo
        >>> def train(model, reward, data):
        ...     GRPOTrainer(model, reward, train_dataset=data, objective=gspo(None)).train()
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *more: Any,
        objective: Objective,
        **options: Any,
    ) -> None:
        check_objective(objective, "TRL", Tokens)
        settings = args or trl.GRPOConfig  # the class holds the defaults
        has_sampler = settings.use_vllm or options.get("rollout_func") is not None
        check_settings(settings, objective, has_sampler=has_sampler, compare_values=True)
        warn_of_replaced(settings, trl.GRPOConfig)
        super().__init__(model, reward_funcs, args, *more, **options)
        self.objective = objective.to(self.accelerator.device)
        self._step_outputs: list[TensorDictBase] = []

    def to_batch(self, inputs: dict[str, Any]) -> TensorDictBase:
        """Convert TRL's inputs into the batch that the objective reads. Override this to add entries."""
        layout, real = self.objective.layout, inputs["completion_mask"].bool()
        old, sampled = inputs.get("old_per_token_logps"), inputs.get("sampling_per_token_logps")
        if old is not None and sampled is not None:  # vLLM gives NaN for a token that it could not score
            sampled = torch.where(sampled.isnan(), old, sampled)
        if sampled is None and self.off_policy_mask_threshold is not None:  # as TRL's mask does
            sampled = old
        entries = {
            layout.tokens: inputs["completion_ids"],
            layout.attention_mask: real,
            layout.token_mask: real & inputs.get("tool_mask", real).bool(),
            layout.advantage: inputs["advantages"],
            layout.reward: inputs.get("rewards"),
            layout.old_log_prob: old,
            layout.ref_log_prob: inputs.get("ref_per_token_logps"),
            layout.generation_log_prob: sampled,
        }
        return TensorDict({k: v for k, v in entries.items() if k is not None and v is not None}, len(real))

    def _calculate_rewards(self, inputs: Any, *args: Any, **options: Any) -> Tensor:
        """Keep this process's rewards, which TRL drops once it has the advantages."""
        each = super()._calculate_rewards(inputs, *args, **options)
        start = self.accelerator.process_index * len(inputs)
        self._rewards = (each * self.reward_weights.to(each.device)).nansum(1)[start : start + len(inputs)]
        return each

    def _generate_and_score_completions(self, *args: Any, **options: Any) -> dict[str, Any]:
        """Subtract what the objective's filters drop from the counts that TRL divides by."""
        inputs = super()._generate_and_score_completions(*args, **options) | {"rewards": self._rewards}
        layout = self.objective.layout
        reads = [
            key for part in self.objective.filters if hasattr(part, "reads") for key in part.reads(layout)
        ]
        if layout.old_log_prob in reads and "old_per_token_logps" not in inputs:
            with torch.no_grad():
                rows = self.args.per_device_train_batch_size
                inputs["old_per_token_logps"] = self._score(self.model, inputs, batch_size=rows)[0]
        batch = self.to_batch(inputs)
        kept = self.objective.count(batch, self._ranks())
        answered = batch[layout.token_mask].any(1)
        rows, filled = sum_over(torch.stack([torch.ones_like(answered).sum(), answered.sum()]), self._ranks())
        return inputs | {
            "num_items_in_batch": kept.decisions,
            _ROWS_KEPT: 1 - (filled - kept.sequences) / rows,
        }

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        check_objective(self.objective, "TRL", Tokens)
        has_sampler = "sampling_per_token_logps" in inputs
        check_settings(
            self, self.objective, has_sampler=has_sampler, compare_values=False
        )  # may be scheduled
        log_prob, entropy, balance = self._score(model, inputs)
        layout = self.objective.layout
        batch = self.to_batch({"old_per_token_logps": log_prob.detach()} | inputs)
        batch.update({layout.log_prob: log_prob, layout.entropy: entropy})

        training, ranks = self.model.training, self.accelerator.num_processes
        parts = self.current_gradient_accumulation_steps if training else 1
        share = parts / self.args.steps_per_generation if training else 1
        rows = torch.as_tensor(inputs.get(_ROWS_KEPT, 1) * len(batch) * parts * ranks)
        out = self.objective(batch, totals=Totals(inputs["num_items_in_batch"] * share, rows, ranks))
        self._report(out, entropy[batch[layout.token_mask]], balance)
        return out["total"] if balance is None else out["total"] + self.router_aux_loss_coef * balance / parts

    def _score(
        self, model: nn.Module, inputs: dict[str, Any], **options: Any
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        score = self._get_per_token_logps_and_entropies
        return score(
            model,
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1),
            inputs["completion_ids"].shape[1],
            compute_entropy=True,
            compute_aux_loss=self.aux_loss_enabled,
            **options,
            **{key: inputs[key] for key in inspect.signature(score).parameters if key in inputs},  # images
        )

    @torch.no_grad()
    def _report(self, out: TensorDictBase, entropies: Tensor, balance: Tensor | None) -> None:
        """Log the objective's outputs once per optimiser step, and TRL's `entropy` and `aux_loss`."""
        found = {} if balance is None else {"aux_loss": self.accelerator.reduce(balance, "mean")}
        if "entropy" not in out:
            sums = torch.stack([entropies.sum(), torch.ones_like(entropies).sum()])
            total, count = sum_over(sums, self._ranks())
            found["entropy"] = total / count.clamp_min(1)
        self._step_outputs.append(out.detach())
        if self.accelerator.sync_gradients or not self.model.training:
            found |= self.objective.merge(self._step_outputs, self._ranks()).exclude("total").to_dict()
            if self.model.training:
                self._adapt(found, len(self._step_outputs))
            self._step_outputs.clear()
        for name, value in found.items():
            self._metrics["train" if self.model.training else "eval"][name].append(value.item())

    def _adapt(self, measured: dict[str, Tensor], parts: int) -> None:
        """Update each adaptive KL in the optimiser step that is the last to train on a generation batch."""
        period, done = self.args.steps_per_generation * self.num_iterations, self._step + 1
        if ended := done // period - (done - parts) // period:
            for kl, name in {term.kl: term.name for term in self._adaptive()}.items():
                kl.update(measured[name], steps=ended * self.args.generation_batch_size)

    def _adaptive(self) -> list[KLTerm]:
        return [term for term in terms_of(self.objective, KLTerm) if term.kl.adapt is not None]

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.args.should_save and self._adaptive():  # first, so that it is in what TRL uploads
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _ADAPTED).write_text(json.dumps({t.name: t.coef.item() for t in self._adaptive()}))
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and Path(checkpoint, _ADAPTED).exists():
            saved = json.loads(Path(checkpoint, _ADAPTED).read_text())
            for term in self._adaptive():
                term.coef = saved.get(term.name, term.coef.item())

    def _ranks(self) -> Group:
        return torch.distributed.group.WORLD if self.accelerator.num_processes > 1 else None
