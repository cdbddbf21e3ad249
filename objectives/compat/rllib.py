"""RLlib's PPO learner with an `Objective` as its loss."""

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from objectives._utils.checks import check_part
from objectives._utils.extras import require
from objectives.batch.layout import Steps
from objectives.compat._adapters import check_kept, check_objective, clip_bounds, terms_of
from objectives.functional.kl import KL
from objectives.functional.surrogates import Clip
from objectives.loss.objective import Objective
from objectives.terms import EntropyTerm, KLTerm, PolicyTerm, ValueTerm

__all__ = ["PPOLearner"]

require("ormsgpack", "rllib")  # Ray may be there without what its RLlib needs
_ppo = require("ray.rllib.algorithms.ppo", "rllib")
_learner = require("ray.rllib.algorithms.ppo.torch.ppo_torch_learner", "rllib")

# RLlib reads these at every update, so the loss is built again when one of them changes.
_SETTINGS = ("clip_param", "use_critic", "vf_loss_coeff", "vf_clip_param", "use_kl_loss", "entropy_coeff")


class PPOLearner(_learner.PPOTorchLearner):  # type: ignore[name-defined]
    """A learner for `PPOConfig().learners(learner_class=PPOLearner)`. By default it has RLlib's loss.

    `learner_config_dict={"objective": f}` takes a function from a module's config to an `Objective` without
    an actor. The config's value loss, entropy bonus and KL penalty are added, unless it has such a term.

    Examples:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> from objectives import SAPO, Objective, PolicyTerm
        >>> own = {"objective": lambda config: Objective(None, terms=[PolicyTerm(SAPO())])}
        >>> config = PPOConfig().learners(learner_class=PPOLearner, learner_config_dict=own)
    """

    def build(self) -> None:
        self._losses: dict[str, _ModuleLoss] = {}
        super().build()
        for module_id in self.module.keys():  # noqa: SIM118
            self._loss_of(module_id, self.config.get_config_for_module(module_id))  # refuses bad settings now

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: dict[str, Any], fwd_out: dict[str, Any]
    ) -> Tensor:
        loss = self._loss_of(module_id, config)
        for term in loss.scheduled:
            term.coef = self.entropy_coeff_schedulers_per_module[module_id].get_current_value()
        for term in loss.adapted:
            term.coef.copy_(self.curr_kl_coeffs_per_module[module_id])
        entries = self._to_batch(loss, self.module[module_id].unwrapped(), batch, fwd_out)
        out = loss.objective(entries)
        loss.last = out.detach().exclude("total").to_dict()
        self.metrics.log_dict(loss.last | loss.rllib_metrics(entries), key=module_id, window=1)
        return out["total"]

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        super().after_gradient_based_update(timesteps=timesteps)
        for module_id, loss in self._losses.items():
            for term in terms_of(loss.objective, KLTerm) if loss.last else ():
                if term.kl.adapt is not None:
                    term.kl.update(loss.last[term.name], steps=self.config.total_train_batch_size)
                    self.metrics.log_value((module_id, "curr_kl_coeff"), term.coef.item(), window=1)
            loss.last = {}

    def remove_module(self, module_id: str, **options: Any) -> Any:
        self._losses.pop(module_id, None)
        return super().remove_module(module_id, **options)

    def _loss_of(self, module_id: str, config: Any) -> "_ModuleLoss":
        settings = [getattr(config, name) for name in _SETTINGS]
        if module_id not in self._losses or self._losses[module_id].settings != settings:
            self._losses[module_id] = _ModuleLoss(config, settings, self._device)
        return self._losses[module_id]

    def _to_batch(
        self, loss: "_ModuleLoss", module: Any, batch: dict[str, Any], fwd_out: dict[str, Any]
    ) -> TensorDictBase:
        layout, columns = loss.objective.layout, {**batch, **fwd_out}
        live = module.get_train_action_dist_cls().from_logits(fwd_out["action_dist_inputs"])
        log_prob = live.logp(batch["actions"])
        entries = {key: columns[key] for key in loss.reads if key in columns and key != "mask"} | {
            layout.log_prob: log_prob,
            layout.old_keys()[0]: batch["action_logp"],
            layout.advantage: batch["advantages"],
            layout.entropy: live.entropy(),
        }
        if "loss_mask" in batch:
            entries[layout.mask_keys()[0]] = batch["loss_mask"]
        if layout.old_kl in loss.reads:
            old = module.get_exploration_action_dist_cls().from_logits(batch["action_dist_inputs"])
            entries[layout.old_kl] = old.kl(live)
        if layout.value_target in loss.reads:
            value = module.compute_values(batch, embeddings=fwd_out.get("embeddings"))
            entries[layout.state_value] = value.requires_grad_(value.requires_grad or log_prob.requires_grad)
            entries[layout.value_target] = batch["value_targets"]
        return TensorDict(entries, log_prob.shape)


class _ModuleLoss:
    """One module's objective, with the terms that follow RLlib's entropy schedule and KL coefficient."""

    def __init__(self, config: Any, settings: list[Any], device: torch.device) -> None:
        make = config.learner_config_dict.get("objective", _clipped)
        if isinstance(make, Objective):
            raise ValueError('"objective" must be a function of the config, since each module needs its own.')
        check_part('"objective"', make, "a function from the config to an Objective")
        own = make(config)
        check_objective(own, "RLlib", Steps)
        if own.layout.mask is None or own.layout.per_agent:
            raise ValueError("RLlib's loss_mask would be lost under this layout. Use the default, Steps().")
        _check_settings(config, own)
        penalties = [term for term in terms_of(own, KLTerm) if term.against == "old"]
        bonuses = terms_of(own, EntropyTerm)
        is_scheduled = not bonuses or isinstance(config.entropy_coeff, list | tuple)
        added: list[Any] = [] if bonuses else [EntropyTerm(0.0)]
        if config.use_critic and not terms_of(own, ValueTerm):
            added.append(ValueTerm(None, coef=config.vf_loss_coeff, max_loss=_bound(config.vf_clip_param)))
        if config.use_kl_loss and not penalties:
            penalties = [KLTerm(KL(config.kl_coeff, estimator="exact"), against="old")]
            added += penalties
        terms = [*own.terms.values(), *added]
        options = {name: getattr(own, name) for name in ("layout", "filters", "reduction", "length")}
        self.objective = Objective(None, terms=terms, **options).to(device)
        self.scheduled = terms_of(self.objective, EntropyTerm)[:1] if is_scheduled else []
        self.penalty = penalties[0] if penalties else None
        self.adapted = [term for term in penalties[:1] if config.use_kl_loss and term.kl.adapt is None]
        self.settings, self.reads = settings, self.objective.in_keys
        self.last: dict[str, Tensor] = {}

    @torch.no_grad()
    def rllib_metrics(self, entries: TensorDictBase) -> dict[str, Tensor]:
        """RLlib's own metrics under its own names. It adapts the KL's coefficient from one of them."""
        zero = torch.zeros_like(self.last["num_valid"])
        names = {"policy_loss": "loss_objective", "vf_explained_var": "explained_variance"}
        found = {theirs: self.last.get(ours, zero) for theirs, ours in names.items()}
        found["mean_kl_loss"] = zero if self.penalty is None else self.last[self.penalty.name]
        found["vf_loss"] = found["vf_loss_unclipped"] = zero
        for term in terms_of(self.objective, ValueTerm)[:1]:
            step, count = self.objective.decisions(entries), self.last["num_valid"].clamp_min(1)
            error = step.value(None) - step.read(step.layout.value_target)
            found["vf_loss"] = step.valid.sum(term(step).loss) / count
            found["vf_loss_unclipped"] = error.square().sum() / count
        return found


def _clipped(config: Any) -> Objective:
    return Objective(None, terms=[PolicyTerm(Clip(_bound(config.clip_param)))])


def _bound(value: float) -> float | None:
    return None if value == math.inf else value


def _check_settings(config: Any, own: Objective) -> None:
    """Refuse a setting that the user has changed, if the objective's own term for it has another value."""
    critics = terms_of(own, ValueTerm) if config.use_critic else []
    penalties = [t.kl for t in terms_of(own, KLTerm) if t.against == "old" and config.use_kl_loss]
    bonuses = [] if isinstance(config.entropy_coeff, list | tuple) else terms_of(own, EntropyTerm)
    defaults = _ppo.PPOConfig()
    for name, found in {
        "clip_param": clip_bounds(own, 0) + clip_bounds(own, 1),
        "vf_loss_coeff": [term.coef for term in critics],
        "vf_clip_param": [term.max_loss for term in critics],
        "entropy_coeff": [term.coef for term in bonuses],
        "kl_coeff": [kl.coef for kl in penalties],
        "kl_target": [kl.adapt.target for kl in penalties if hasattr(kl.adapt, "target")],
    }.items():
        check_kept(name, getattr(config, name), found, default=getattr(defaults, name))
    # RLlib's adaptation starts from its own coefficient.
    check_kept("kl_coeff", config.kl_coeff, [kl.coef for kl in penalties[:1] if kl.adapt is None])
