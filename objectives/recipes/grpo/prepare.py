"""What a sampled batch needs before it can be trained on."""

from tensordict import TensorDictBase

from objectives import KL, Rescore
from objectives.recipes.grpo.model import LanguageModel
from objectives.recipes.grpo.parts import LAYOUT, build_advantage
from objectives.recipes.run import Run


class Prepare:
    """Writes the old log-probs, the reference's if there is a KL, and the advantages."""

    def __init__(self, model: LanguageModel, kl: KL | None, run: Run) -> None:
        config = model.config
        self._model, self._advantage = model, build_advantage(config, kl, run)
        # With the same weights in float32, the sampler's log-probs are the trainer's, which saves a pass.
        sampler_may_differ = config.bf16 or config.error_threshold is not None
        self._scorers = [Rescore(model.scorer, layout=LAYOUT)] if sampler_may_differ else []
        if kl is not None:
            reference = LanguageModel(config, run.device).scorer
            self._scorers.append(Rescore(reference, layout=LAYOUT, into=LAYOUT.ref_log_prob))

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        batch["old_log_prob"] = batch["generation_log_prob"]
        with self._model.autocast():
            for rescore in self._scorers:
                rescore(batch)
        return self._advantage(batch)
