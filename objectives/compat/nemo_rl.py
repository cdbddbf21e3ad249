"""An `Objective` and our advantages behind NeMo-RL's protocols. NeMo-RL is imported only for its enums."""

import functools
import importlib
from collections import defaultdict
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from objectives._utils.keys import Key
from objectives._utils.numerics import clamp_log_ratio, within
from objectives.advantages import LengthAdaptive, ReinforcePlusPlus, TokenGAE, Whiten
from objectives.batch.layout import Layout, Tokens
from objectives.batch.metrics import Mean, Setting, Sum
from objectives.compat import _adapters as adapters
from objectives.functional.kl import KL
from objectives.functional.surrogates import Clip
from objectives.loss.objective import Objective
from objectives.loss.report import kinds_of
from objectives.scoring.decisions import Decisions
from objectives.terms import KLTerm, NLLTerm, PolicyTerm
from objectives.terms.correction import Correction

__all__ = [
    "GeneralizedAdvantageEstimator",
    "LossFunction",
    "NeMoKLTerm",
    "ReinforcePlusPlusAdvantageEstimator",
]

_PER_TOKEN = {
    "tokens": "input_ids",
    "token_mask": "token_mask",
    "advantage": "advantages",
    "old_log_prob": "prev_logprobs",
    "generation_log_prob": "generation_logprobs",
    "ref_log_prob": "reference_policy_logprobs",
}
_ABSENT: dict[Any, str] = {
    "entropy": "It computes only the log-probs of the chosen tokens.",
    "value_target": "It trains its critic itself.",
}
_DEFAULTS = {"reference_policy_kl_type": "k3", "kl_input_clamp_value": 20.0, "kl_output_clamp_value": 10.0}


class LossFunction:
    """NeMo-RL's protocol for a loss, to stand in for its `ClippedPGLossFn`.

    Args:
        objective: A loss without an actor, such as `dapo(None)`.
        config: The `loss_fn` section of NeMo-RL's config. A setting that the objective would lose is refused.
        use_fused_linear_logprobs: As for NeMo-RL's loss: true if the model returns log-probs, not logits.

    Examples:
        >>> from objectives import dapo
        >>> data = {"token_mask": torch.ones(1, 3), "sample_mask": torch.tensor([0.5])}
        >>> data |= {"advantages": torch.ones(1, 3), "prev_logprobs": -torch.ones(1, 3)}
        >>> LossFunction(dapo(None))(-torch.ones(1, 2), data, torch.tensor(2.0), torch.tensor(4.0))[0]
        tensor(-0.2500)
    """

    def __init__(
        self, objective: Objective, config: Any = None, *, use_fused_linear_logprobs: bool = False
    ) -> None:
        adapters.check_objective(objective, "NeMo-RL", Tokens)
        adapters.check_no_filters(objective, "NeMo-RL")
        adapters.check_not_adaptive(objective, "NeMo-RL")
        adapters.check_not_read(objective, "NeMo-RL", _ABSENT)
        if config is not None:
            config = _settings(config)
            _check_settings(objective, config)
        self.objective, self.use_fused_linear_logprobs = objective, use_fused_linear_logprobs
        self._estimator = getattr(config, "reference_policy_kl_type", "k3")

    @property
    def input_type(self) -> Any:
        return _interfaces().LossInputType.LOGPROB

    @property
    def loss_type(self) -> Any:
        kinds = _interfaces().LossType
        return kinds.TOKEN_LEVEL if self.objective.reduction == "mean" else kinds.SEQUENCE_LEVEL

    @property
    def reference_policy_kl_penalty(self) -> float:
        """Unless this is 0, NeMo-RL also computes the log-probs from before top-k and top-p."""
        return sum(float(getattr(term, "coef", 1.0)) for term in _reading_the_reference(self.objective))

    @functools.cached_property
    def metric_normalizations(self) -> dict[str, Any]:
        """What each metric is divided by. A call adds those that it turns out to report."""
        kinds = _interfaces().MetricNormalizer
        names = [name for name in self.objective.out_keys if not name.startswith("loss_")]
        means = dict.fromkeys([*names, "token_mult_prob_error", "gen_kl_error"], kinds.TOKENS)
        return means | dict.fromkeys(["num_valid", "num_valid_samples"], kinds.NONE)

    def __call__(
        self,
        next_token_logprobs: Tensor,
        data: Mapping[str, Any],
        global_valid_seqs: Tensor,
        global_valid_toks: Tensor,
    ) -> tuple[Tensor, dict[str, float]]:
        """Return this micro-batch's share of the loss and of the metrics. NeMo-RL adds the shares up."""
        objective, weights = self.objective, data["sample_mask"]
        batch = self._to_batch(next_token_logprobs, data)
        tokens = float(global_valid_toks) or 1.0
        count = tokens if objective.reduction == "mean" else float(global_valid_seqs) or 1.0
        divisor = count * (objective.length or 1)
        loss: Any = 0
        metrics: dict[str, float] = defaultdict(float)
        for weight in weights.unique().tolist():  # the metrics are weighted too, as the global counts are
            for out in self._outputs(batch[weights == weight]):
                loss = loss + out["total"] * (weight / divisor)
                for name, kind in kinds_of(out).items():
                    if name.startswith("loss_"):
                        metrics[name] += out[name].item() * weight / divisor
                    elif kind in (Mean, Setting):
                        metrics[self._declared(name, "TOKENS")] += (
                            (out[name] * out["num_valid"]).item() * weight / tokens
                        )
                    elif kind is Sum and name not in ("total", "num_valid"):
                        metrics[self._declared(name, "NONE")] += out[name].item()
        counts = {"num_valid": batch["token_mask"].sum().item(), "num_valid_samples": weights.sum().item()}
        return loss, {"loss": loss.item(), **metrics, **counts, **self._sampler_gap(batch, weights, tokens)}

    def _to_batch(self, log_prob: Tensor, data: Mapping[str, Any]) -> TensorDictBase:
        entries = {ours: data[theirs][:, 1:] for ours, theirs in _PER_TOKEN.items() if theirs in data}
        batch = TensorDict(entries | {"log_prob": log_prob}, len(log_prob))
        batch["token_mask"] = (batch["token_mask"] != 0) & (data["sample_mask"] != 0).unsqueeze(1)
        if "rewards" in data:
            batch["next", "reward"] = data["rewards"]
        if "curr_logprobs_unfiltered" in data:
            batch["unfiltered"] = data["curr_logprobs_unfiltered"]
        if _is_on_policy(self.objective):
            batch["old_log_prob"] = log_prob.detach()
        elif "old_log_prob" in batch and not batch["old_log_prob"].any() and log_prob.min() < -1:
            raise ValueError(
                '"prev_logprobs" is all 0, which NeMo-RL writes under force_on_policy_ratio. Turn that off, '
                'or give the PolicyTerm ratio="on_policy".'
            )
        return batch

    def _outputs(self, batch: TensorDictBase) -> list[TensorDictBase]:
        """The reference is scored without top-k and top-p, so the terms that read it need the same."""
        objective = self.objective
        apart = _reading_the_reference(objective) if "unfiltered" in batch else []
        calls = [([term for term in objective.terms.values() if term not in apart], batch)]
        if apart:
            unfiltered = batch.copy().set("log_prob", batch["unfiltered"])
            if _is_on_policy(objective):
                unfiltered["old_log_prob"] = batch["unfiltered"].detach()
            calls.append((apart, unfiltered))
        row_means = objective.reduction == "sequence_mean"
        return [adapters.summed(t, objective.layout, part, row_means=row_means) for t, part in calls if t]

    def _sampler_gap(self, batch: TensorDictBase, weights: Tensor, tokens: float) -> dict[str, float]:
        """Two metrics of NeMo-RL's own loss, which its training loop reads."""
        if "generation_log_prob" not in batch or "old_log_prob" not in batch:
            return {}
        sampled, old, mask = batch["generation_log_prob"], batch["old_log_prob"], batch["token_mask"]
        kl = KL(1.0, estimator=self._estimator, input_clamp=None, output_clamp=None)
        gaps = {"token_mult_prob_error": (sampled - old).abs().exp(), "gen_kl_error": kl(sampled, old)}
        return {name: (gap * weights.unsqueeze(1))[mask].sum().item() / tokens for name, gap in gaps.items()}

    def _declared(self, name: str, kind: str) -> str:
        if "metric_normalizations" in vars(self):
            self.metric_normalizations[name] = _interfaces().MetricNormalizer[kind]
        return name


class NeMoKLTerm(KLTerm):
    """A `KLTerm` to the reference with the gradient of NeMo-RL's, which differs from a plain term's.

    The estimate is multiplied by a ratio before its output clamp. That ratio is 1 with a gradient or, with
    `weighted=True`, the ratio to the sampler, as under `use_on_policy_kl_approximation`.
    """

    _choices: ClassVar = {"against": ("reference",)}

    def reads(self, layout: Layout) -> list[Key]:
        return [layout.ref_log_prob, *([layout.generation_log_prob] if self.weighted else [])]

    def estimate(self, step: Decisions) -> Tensor:
        kl, live, reference = self.kl, step.log_prob, step.read_log_prob(step.layout.ref_log_prob)
        drawn = step.read_log_prob(step.layout.generation_log_prob) if self.weighted else live.detach()
        ratio, gap = clamp_log_ratio(live - drawn).exp(), reference - live
        ratio = torch.where(within(gap, kl.input_clamp) == gap, ratio, ratio.detach())
        return within(ratio * kl.unclamped(live, reference), kl.output_clamp)


class ReinforcePlusPlusAdvantageEstimator:
    """NeMo-RL's estimator of this name, with a KL in the reward that heeds the configured clamps.

    Args:
        estimator_config: Its `minus_baseline` is read.
        loss_config: The `loss_fn` section of NeMo-RL's config.
    """

    def __init__(self, estimator_config: Any, loss_config: Any) -> None:
        baseline = "mean" if _settings(estimator_config, "minus_baseline").minus_baseline else None
        self.module = ReinforcePlusPlus(baseline=baseline, kl=_reward_kl(loss_config), kl_to_go=False)

    def compute_advantage(
        self,
        prompt_ids: Tensor,
        rewards: Tensor,
        mask: Tensor,
        logprobs_policy: Tensor | None = None,
        logprobs_reference: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """Return each token's advantage, whitened as NeMo-RL does it: with `mask` as the weights."""
        batch = _rollout(rewards, mask, old_log_prob=logprobs_policy, ref_log_prob=logprobs_reference)
        batch["group_id"] = prompt_ids.unique(dim=0, return_inverse=True)[1]
        returns, shares = self.module(batch)["value_target"], mask / mask.sum().clamp_min(1e-8)
        centred = returns - (shares * returns).sum()
        return torch.where(mask != 0, centred * (shares * centred**2).sum().clamp_min(1e-8).rsqrt(), 0)


class GeneralizedAdvantageEstimator:
    """NeMo-RL's estimator of this name, with a KL in the reward that heeds the configured clamps.

    Args:
        estimator_config: The `adv_estimator` section of NeMo-RL's config for PPO.
        loss_config: Its `loss_fn` section.
    """

    def __init__(self, estimator_config: Mapping[str, Any], loss_config: Any) -> None:
        policy, value = (
            estimator_config["gae_lambda"] if estimator_config[key] is None else estimator_config[key]
            for key in ("gae_lambda_policy", "gae_lambda_value")
        )
        if (alpha := estimator_config["length_adaptive_alpha"]) > 0:
            policy = LengthAdaptive(alpha)
        gamma, kl = estimator_config["gae_gamma"], _reward_kl(loss_config)
        self.module = TokenGAE(None, gamma=gamma, lmbda=policy, value_lmbda=value, kl=kl)
        self.whiten = Whiten(layout=Tokens()) if estimator_config["normalize_advantages"] else None

    def compute_advantage(
        self,
        prompt_ids: Tensor,
        rewards: Tensor,
        mask: Tensor,
        values: Tensor,
        reference_logprobs: Tensor | None = None,
        logprobs: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """Return each token's advantage and return."""
        entries = {"state_value": values, "old_log_prob": logprobs, "ref_log_prob": reference_logprobs}
        batch = self.module(_rollout(rewards, mask, **entries))
        return (batch if self.whiten is None else self.whiten(batch))["advantage"], batch["value_target"]


def _rollout(rewards: Tensor, mask: Tensor, **entries: Tensor | None) -> TensorDictBase:
    given = {key: entry for key, entry in entries.items() if entry is not None}
    return TensorDict(given | {"token_mask": mask != 0, "next": {"reward": rewards}}, len(mask))


def _settings(config: Any, required: str = "reference_policy_kl_penalty") -> Any:
    """A section of the config by attributes. A dict may leave out the settings that it does not change."""
    config = SimpleNamespace(**{**_DEFAULTS, **config}) if isinstance(config, Mapping) else config
    if not hasattr(config, required):
        raise ValueError(f"The config has no {required}. Pass the section of NeMo-RL's config that has it.")
    return config


def _reward_kl(config: Any) -> KL | None:
    config = _settings(config)
    if not getattr(config, "use_kl_in_reward", False) or not config.reference_policy_kl_penalty:
        return None
    clamps = {"input_clamp": config.kl_input_clamp_value, "output_clamp": config.kl_output_clamp_value}
    return KL(config.reference_policy_kl_penalty, estimator=config.reference_policy_kl_type, **clamps)


def _interfaces() -> Any:
    return importlib.import_module("nemo_rl.algorithms.loss.interfaces")


def _is_on_policy(objective: Objective) -> bool:
    return any(getattr(term, "on_policy", False) for term in objective.terms.values())


def _reading_the_reference(objective: Objective) -> list[Any]:
    terms = [term for term in objective.terms.values() if hasattr(term, "reads")]
    return [term for term in terms if "ref_log_prob" in term.reads(objective.layout)]


def _check_settings(objective: Objective, config: Any) -> None:
    """Refuse a setting for which the objective has no part, or a part with other numbers."""
    policies = adapters.terms_of(objective, PolicyTerm)
    surrogates = {type(term.surrogate).__name__ for term in policies}
    corrections = [part for term in policies for part in term.corrections if isinstance(part, Correction)]
    penalties = [term for term in adapters.terms_of(objective, KLTerm) if term.against == "reference"]
    likelihoods, reads_reference = adapters.terms_of(objective, NLLTerm), _reading_the_reference(objective)
    in_reward = getattr(config, "use_kl_in_reward", False)
    if reads_reference and (in_reward or not config.reference_policy_kl_penalty):
        raise ValueError(
            "The objective has a KL. Set reference_policy_kl_penalty to its coefficient, or NeMo-RL keeps no "
            "reference; and turn use_kl_in_reward off, or the KL is charged twice. Or leave the term out."
        )
    for name, (has_part, part) in {
        "reference_policy_kl_penalty": (reads_reference or in_reward, "kl=KL(coef)"),
        "use_on_policy_kl_approximation": (all(t.weighted for t in penalties), "KLTerm(weighted=True)"),
        "use_importance_sampling_correction": (any(t.corrections for t in policies), "a Correction"),
        "force_on_policy_ratio": (_is_on_policy(objective), 'ratio="on_policy"'),
        "sequence_level_importance_ratios": (
            any(t.ratio == "sequence" for t in policies),
            'ratio="sequence"',
        ),
        "use_cispo": ("CISPO" in surrogates, "the surrogate CISPO"),
        "disable_ppo_ratio": ("Reinforce" in surrogates, "the surrogate Reinforce"),
        "positive_example_nll_weight": (likelihoods, "an NLLTerm"),
    }.items():
        if getattr(config, name, None) and not has_part:
            raise ValueError(f"{name} would be lost. Give the objective {part}, or turn the setting off.")
    modes = {"truncate": "tis", "mask": "icepop"}
    duals = [term.surrogate.dual for term in policies if isinstance(term.surrogate, Clip)]
    for name, (default, found) in {
        "token_level_loss": (True, [objective.reduction == "mean"]),
        "ratio_clip_min": (0.2, adapters.clip_bounds(objective, 0)),
        "ratio_clip_max": (0.2, adapters.clip_bounds(objective, 1)),
        "ratio_clip_c": (None, duals),
        "reference_policy_kl_penalty": (None, [term.coef for term in penalties]),
        "reference_policy_kl_type": ("k3", [term.kl.estimator for term in penalties]),
        "kl_input_clamp_value": (20.0, [term.kl.input_clamp for term in penalties]),
        "kl_output_clamp_value": (10.0, [term.kl.output_clamp for term in penalties]),
        "truncated_importance_sampling_type": (None, [modes[part.mode] for part in corrections]),
        "truncated_importance_sampling_ratio": (None, [part.max_weight for part in corrections]),
        "truncated_importance_sampling_ratio_min": (0, [part.min_weight for part in corrections]),
    }.items():
        value = getattr(config, name, default)
        is_lifted = value is None and name.startswith("kl_")
        adapters.check_kept(name, torch.inf if is_lifted else value, found, default=default)
