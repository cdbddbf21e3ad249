"""What a sampled batch needs before it can be trained on."""

import functools
from collections.abc import Callable

import torch
from tensordict import TensorDictBase

from objectives import KL, Rescore, Tokens
from objectives.recipes.grpo.model import LanguageModel
from objectives.recipes.grpo.parts import build_advantage, layout_of
from objectives.recipes.run import Run

_Step = Callable[[TensorDictBase], object]


class Prepare:
    """Writes the old log-probs, those of a reference or a teacher if there is one, and the advantages."""

    def __init__(self, model: LanguageModel, kl: KL | None, run: Run) -> None:
        config, layout = model.config, layout_of(model.config)
        self._model, self._advantage = model, build_advantage(config, kl, run)
        # With the same weights in float32, the sampler's log-probs are the trainer's, which saves a pass.
        rounds = config.bf16 or model.network.dtype != torch.float32
        sampler_may_differ = rounds or config.error_threshold is not None
        self._scorers: list[_Step] = [Rescore(model.scorer, layout=layout)] if sampler_may_differ else []
        if kl is not None:
            self._scorers.append(_reference(model, layout))
        if config.teacher is not None:
            teacher = model.frozen_scorer("--teacher", config.teacher)
            self._scorers.append(Rescore(teacher, layout=layout, into="teacher_log_prob"))

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        batch["old_log_prob"] = batch["generation_log_prob"]
        with self._model.autocast():
            for rescore in self._scorers:
                rescore(batch)
        return self._advantage(batch)


def _reference(model: LanguageModel, layout: Tokens) -> _Step:
    """What scores a batch with the starting model."""
    scorer = model.scorer if model.has_adapter else model.frozen_scorer("--model", model.config.model)
    rescore = Rescore(scorer, layout=layout, into=layout.ref_log_prob)
    # An adapter's first weights stand in for its live ones. Those of a new adapter switch it off.
    first = {
        name: weight.detach().clone() for name, weight in rescore.named_parameters() if weight.requires_grad
    }
    return functools.partial(torch.func.functional_call, rescore, first)
