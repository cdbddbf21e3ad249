"""What the drop-ins for PPO and A2C share: the course of a call, the masks and the critic.

Each method keeps TorchRL's signature and is called where TorchRL calls it, so a user's override still runs.
"""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn
from torchrl.objectives import LossModule, distance_loss

from objectives._utils.checks import check_choice
from objectives._utils.internals import lookup, scalars
from objectives._utils.keys import Key
from objectives._utils.numerics import widen, within
from objectives._utils.settings import is_built_in
from objectives.batch.layout import Agents, Steps
from objectives.batch.layout.base import DEFAULT
from objectives.batch.metrics import ExplainedVariance
from objectives.compat.torchrl import actors, batches, weights
from objectives.compat.torchrl.masks import Masks, fit_mask
from objectives.loss.objective import Objective
from objectives.terms import Term, ValueTerm

_SET_BY_TORCHRL = ("value_type", "gamma")  # in make_value_estimator
_HELD = [f"{kind}{name}_params" for kind in ("", "target_") for name in weights.NETWORKS]


def check_options(loss: LossModule, options: dict[str, Any], also: Collection[str] = ()) -> None:
    """Refuse the arguments that TorchRL's constructor would swallow."""
    parents: list[Any] = [kind for kind in type(loss).__mro__ if kind.__module__.startswith("torchrl.")]
    known = {name for kind in parents for name in inspect.signature(kind.__init__).parameters}
    for name in options.keys() - (known - {"self", "args", "kwargs"}) - {*also}:
        raise TypeError(f"{type(loss).__name__} has no option {name!r}. Check its spelling.")
    check_choice("reduction", options.get("reduction") or "mean", ("mean", "sum", "none"))


def check_setting(loss: LossModule, name: str) -> None:
    """Refuse to assign a name that nothing reads. A user's subclass may have any."""
    if is_built_in(loss) and not (name.startswith("_") or hasattr(type(loss), name) or hasattr(loss, name)):
        held = [*dict(loss.named_buffers(recurse=False)), *vars(loss)]
        settings = ", ".join(each for each in held if not each.startswith("_"))
        raise AttributeError(f"{type(loss).__name__} has no setting {name!r}. Its settings are {settings}.")


class ActorCriticLoss(LossModule):
    """Stands before one of TorchRL's losses in a subclass, which defines the actor's part of the loss."""

    tensor_keys: Any
    algorithm = "PPO"
    delay_actor = separate_losses = log_explained_variance = False  # A2C lacks these

    def __init__(self, actor_network: Any = None, critic_network: Any = None, **options: Any) -> None:
        check_options(self, options, also=("critic_coef", "entropy_coef"))  # TorchRL tells their new names
        super().__init__(actor_network, critic_network, **options)
        self.separate_losses = options.get("separate_losses", False)
        self._refresh_parameters()

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._refresh_parameters()
        keys = self.tensor_keys
        batch = batches.working_copy(tensordict, keys, self.loss_mask_key == "auto")
        masks = self._masks(batch)
        masks.make_finite(batch)
        # V-trace runs the actor, which writes over the old distribution.
        stored, advantage = batch.copy(), self._advantage(batch)
        batches.mark_sequences([self.actor_network, self.critic_network], batch, stored, masks)
        old_value = lookup(batch, keys.value)
        shape = batches.for_each_agent(advantage, batch, keys).shape[:-1]
        out = self._actor_outputs(batches.Step(batch, stored, masks, masks.fill(advantage), shape))
        if self._trains_critic():
            if self.clip_value and isinstance(old_value, Tensor):  # the actor may have written over it
                batch.set(keys.value, old_value)
            names = ("loss_critic", "value_clip_fraction", "explained_variance")
            out |= {name: x for name, x in zip(names, self.loss_critic(batch), strict=False) if x is not None}
        for name in out:
            if name.startswith("loss_") and isinstance(out[name], Tensor):
                out[name] = self._reduce_loss(out[name], batch).squeeze(-1)
        reduced = scalars(out)
        self._clear_weakrefs(batch, reduced, *(_HELD if self.functional else ()))
        return reduced

    def loss_critic(self, tensordict: TensorDictBase) -> tuple[Any, ...]:
        """Return the critic's loss at each step, then `value_clip_fraction` and `explained_variance`."""
        batch, masks = tensordict.detach() if self.separate_losses else tensordict, self._masks(tensordict)
        with weights.critic_weights(self):
            values = batches.critic_values(self, batch)
        inputs = self._normalised(values, masks)
        if isinstance(inputs[0], Tensor):
            return self._value_outputs(masks, *inputs)
        heads = {
            key: self._value_outputs(masks, *(None if x is None else x[key] for x in inputs))
            for key in inputs[0].keys(True, True)
        }
        columns = [dict(zip(heads, column, strict=True)) for column in zip(*heads.values(), strict=True)]
        return tuple(None if any(x is None for x in each.values()) else TensorDict(each) for each in columns)

    def as_objective(self, batch: TensorDictBase) -> Objective:
        """Build an `Objective` with the same networks, keys and settings. `audit` examines that."""
        keys, group = self.tensor_keys, batches.group_of(batch, self.tensor_keys)
        mask = DEFAULT if self.loss_mask_key == "auto" else list(self._masks(batch).found) or None
        named = {"advantage": keys.advantage, "value_target": keys.value_target, "state_value": keys.value}
        named |= {"old_log_prob": keys.sample_log_prob, "mask": mask, "weight": None}
        layout = Steps(**named) if group is None else Agents(group, **named)
        ends = {name: getattr(keys, name) for name in ("reward", "done", "terminated")}
        ends = {name: key for name, key in ends.items() if not isinstance(key, list)}
        terms = self._actor_terms()
        if self._trains_critic():
            options = {"loss": self.loss_critic_type, "clip": self.clip_value or None}
            terms.append(ValueTerm(self.critic_network, coef=self.critic_coeff, **options))
        return Objective(self.actor_network, terms=terms, layout=layout.with_keys(action=keys.action, **ends))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the current parameters, including those of a module that you have replaced."""
        if "_known_parts" in vars(self):
            self._refresh_parameters()
        return super().named_parameters(prefix, recurse)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """Return the state of the current networks, and the coefficients."""
        self._refresh_parameters()
        return super().state_dict(*args, **options)

    def load_state_dict(self, state_dict: Any, *args: Any, **options: Any) -> Any:
        """Load a state into the current networks."""
        self._refresh_parameters()
        return super().load_state_dict(state_dict, *args, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        built = "_known_parts" in self.__dict__
        if built and name in weights.NETWORKS:
            weights.replace_in_estimator(self._value_estimator, getattr(self, name), value)
            if self.functional:
                self.__dict__[name] = value
                return self._refresh_parameters()
        is_scheduled = isinstance(value, int | float) and name in self._all_schedulable_buffers
        if built and not is_scheduled and name not in _SET_BY_TORCHRL:  # TorchRL checks the scheduled ones
            check_setting(self, name)
        return super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._refresh_parameters()
        state = super().__getstate__()
        return {key: x for key, x in state.items() if not key.startswith(("_cache", "_known_parts"))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._refresh_parameters()

    def _actor_outputs(self, step: batches.Step) -> dict[str, Any]:
        """Return the actor's losses at each step, and its metrics."""
        raise NotImplementedError

    def _actor_terms(self) -> list[Term]:
        """Return the same losses as the terms of an `Objective`."""
        raise NotImplementedError

    def _refresh_parameters(self) -> None:
        if "_known_parts" not in self.__dict__:  # torch 2.11 cannot trace setdefault here
            self._known_parts: dict[str, list] = {}
        if weights.refresh_parameters(self, self._known_parts):
            self._erase_cache()

    def _trains_critic(self) -> bool:
        return self.critic_network is not None and self.critic_coeff is not None

    def _masks(self, batch: TensorDictBase) -> Masks:
        return Masks(batch, self._loss_mask_keys())

    def _loss_mask_keys(self) -> tuple[Key, ...]:
        return (*super()._loss_mask_keys(), batches.PRESENT)

    @staticmethod
    def _expand_loss_mask(mask: Tensor, loss: Tensor) -> Tensor:
        return LossModule._expand_loss_mask(fit_mask(mask, loss), loss)

    def _advantage(self, batch: TensorDictBase) -> Tensor:
        keys = self.tensor_keys
        computed = keys.advantage not in batch
        if computed and (self.critic_network is None or "next" not in batch):
            raise batches.no_advantage(batch, keys)
        if computed:
            params = self.critic_network_params.detach() if self.functional else None
            self.value_estimator(batch, params=params, target_params=self.target_critic_network_params)
        advantage = actors.read(batch, keys.advantage, "The value estimator must write it.", side="right")
        advantage = batches.as_column(advantage, batch, keys)
        return self._maybe_normalize_advantage(widen(advantage), batch, update_norm=computed)

    def _scale_advantage(self, advantage: Tensor, tensordict: TensorDictBase, *, update: bool) -> Tensor:
        key = self.tensor_keys.value_target
        target = tensordict.get(key, None) if update else None
        if target is not None and (rows := self._masks(tensordict).combined(target)) is not None:
            tensordict, update = TensorDict({key: target[rows]}), bool(rows.any())
        return super()._scale_advantage(advantage, tensordict, update=update)

    def _normalised(self, values: tuple[Any, ...], masks: Masks) -> tuple[Any, ...]:
        """Return the target, the live value and the stored value, in the units of the critic's loss."""
        return values

    def _value_outputs(self, masks: Masks, target: Any, value: Any, old: Any) -> tuple[Any, ...]:
        target, value = masks.fill(target), masks.fill(value)
        loss, clipped, explained = distance_loss(target, value, self.loss_critic_type), None, None
        if self.clip_value:
            old = masks.fill(old)
            held = old + within(value - old, self.clip_value)
            loss = torch.maximum(loss, distance_loss(target, held, self.loss_critic_type))
            clipped = masks.mean(((value - old).abs() > self.clip_value).to(value.dtype))
        if self.log_explained_variance:
            (bias, unexplained), (mean, variance) = map(masks.moments, (value.detach() - target, target))
            explained = ExplainedVariance.result([bias, mean, unexplained, variance, None])
        return self.critic_coeff * loss if self._trains_critic() else loss, clipped, explained
