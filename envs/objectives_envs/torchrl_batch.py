"""Any TorchRL environment, as a batch with one dimension."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl import envs
from torchrl.data import BoundedContinuous, Composite, NonTensor, TensorSpec, Unbounded

from objectives_envs.base import FLAGS, SUCCESS, BatchEnv, Translator, seeds_from
from objectives_envs.resets import ResetCheck

_NOT_SHOWN = (*FLAGS, "episode_return", "is_init", "final")
_RUNNING = (envs.VecNorm, envs.VecNormV2)


class TorchRLBatch(BatchEnv):
    """Steps TorchRL environments with their transforms, and keeps their entries under the same keys.

    Continuous actions are clipped to their bounds. Rewards become float32, and a sole one is ``reward``.

    Args:
        make: Returns the environment. A batched one keeps its own size. One that is not ``batch_locked`` is
            stepped with `num_envs` rows at once, and any other is made `num_envs` times.

    Examples:
        >>> from torchrl.envs import PendulumEnv
        >>> TorchRLBatch(PendulumEnv, 4).rollout(3)["next", "thdot"].shape
        torch.Size([4, 3])
    """

    def __init__(
        self, make: Callable[[], envs.EnvBase], num_envs: int = 1, *, device: torch.device | str = "cpu"
    ) -> None:
        first = make()
        _require_supported(first)
        shape = first.batch_size or torch.Size([] if first.batch_locked else [num_envs])
        copies = [first, *(make() for _ in range(0 if shape else num_envs - 1))]
        count = len(copies) * shape.numel()

        def batched(spec: Composite) -> Composite:
            one = spec[(0,) * first.ndim] if first.ndim else spec
            return one.expand(count, *one.shape).clone().to(device)

        shown = batched(first.observation_spec).update(batched(first.full_done_spec))
        keys = [key for key, spec in shown.items(True, True) if not isinstance(spec, NonTensor)]
        keys = [key for key in keys if (key if isinstance(key, str) else key[0]) not in _NOT_SHOWN]
        super().__init__(count, device=device, observation=_only(shown, keys))
        self.full_action_spec, rewards = batched(first.full_action_spec), batched(first.full_reward_spec)
        self._paid = {key: key for key in first.reward_keys}  # each reward's key here, and in a copy
        if _has_sole_reward(first):
            self._paid = {"reward": next(iter(self._paid), "reward")}
            rewards = Composite(reward=Unbounded((count, 1)), shape=[count])
        for key in self._paid:
            rewards[key] = Unbounded(rewards[key].shape, device=device)
        self.full_reward_spec = rewards
        self._erased = set(keys) - set(first.done_keys) if _resets_itself(first) else set()
        self._copies = [copy.append_transform(_GuardResets(copy)) for copy in copies]
        self._shape, self._shown = shape, keys
        self._states: list[TensorDictBase] = []  # what each copy's next step starts from
        self._seen: list[TensorDictBase] = []

    def _advance(self, tensordict: TensorDictBase) -> dict[Any, Tensor]:
        actions, steps = _fitted(tensordict, self.full_action_spec).split(self._shape.numel()), []
        for index, (copy, state) in enumerate(zip(self._copies, self._states, strict=True)):
            own = actions[index].reshape(self._shape) if self._shape else actions[index][0]
            step, self._states[index] = copy.step_and_maybe_reset(state.update(own.to(_device_of(copy))))
            steps.append(step["next"])
        after = self._joined(steps, [*self._shown, *self._paid.values(), *FLAGS])
        done, terminated = (after[name].reshape(-1, 1) for name in ("done", "terminated"))
        truncated = (done & ~terminated) | after.get("truncated", done & False).reshape(-1, 1)
        for key, entry in after.select(*self._shown).items(True, True):
            ended = done.reshape(-1, *[1] * (entry.ndim - 1))
            if key in self._erased or entry.is_floating_point():
                lost = ended if key in self._erased else ended & entry.isnan()
                after[key] = torch.where(lost, self._seen[0][key], entry)
            if _is_reported(key) and key not in self._erased and entry.numel() == len(entry):
                name = key if isinstance(key, str) else "/".join(key[1:])
                pair = torch.stack([entry.flatten().float(), torch.ones_like(done[:, 0]).float()], -1)
                self._endings[name] = self._endings.get(name, 0) + pair.where(
                    done & pair[:, :1].isfinite(), 0
                )
        self._seen[:] = [after.select(*self._shown)]
        specs = self.full_reward_spec
        rewards = {key: after[own].float().reshape(specs[key].shape) for key, own in self._paid.items()}
        return {**rewards, "terminated": terminated, "truncated": truncated}

    @property
    def original(self) -> envs.EnvBase:
        """The first copy, with its transforms."""
        return self._copies[0]

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        if tensordict is None or "_reset" not in tensordict:
            rows = TensorDict(batch_size=self._shape)
            self._states[:] = [
                c.reset(None if c.batch_size == self._shape else rows.to(_device_of(c))) for c in self._copies
            ]
        return super()._reset(tensordict)

    def _restart(self, rows: Tensor) -> None:
        self._seen[:] = [self._joined(self._states, self._shown)]  # the step has reset those that ended

    def _joined(self, parts: list[TensorDictBase], keys: list[Any]) -> TensorDictBase:
        """Copy these entries into one batch. A simulator may write over its own tensors."""
        rows = [part.select(*keys, strict=False) for part in parts]
        joined: Any = (
            torch.stack(rows).contiguous().reshape(-1) if not self._shape else rows[0].reshape(-1).clone()
        )
        absent = {key: self.observation_spec[key].zero() for key in self._shown if key not in joined}
        return joined.to(self.device).update(absent)

    def _observe(self) -> dict[str, Any]:
        return dict(self._seen[0].copy().items())

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            for copy, own in zip(self._copies, seeds_from(seed, len(self._copies)), strict=True):
                copy.set_seed(own >> 1)

    def running_statistics(self, make: Callable[[], Any]) -> dict[str, str]:
        first, found = self._copies[0], {}
        for part in _transforms(first, _RUNNING):
            for key in () if part.frozen else part.in_keys:
                found["rewards" if key in first.reward_keys else "observations"] = type(part).__name__
        if norms := list(_transforms(first, envs.ObservationNorm)):  # `init_stats` gives others each time
            for one, other in zip(norms, _transforms(again := make(), envs.ObservationNorm), strict=True):
                if not (torch.equal(one.loc, other.loc) and torch.equal(one.scale, other.scale)):
                    found["observations"] = "ObservationNorm"
            again.close(raise_if_closed=False)
        return found

    def describe_spaces(self) -> dict[str, str]:
        bounded = {
            k: s[0] for k, s in self.full_action_spec.items(True, True) if isinstance(s, BoundedContinuous)
        }
        return {
            str(key): f"from {s.space.low.tolist()} to {s.space.high.tolist()}" for key, s in bounded.items()
        }

    def translator(self) -> Translator:
        return _EntryTranslator(
            {key: self.observation_spec[key][0] for key in self._shown}, self.full_action_spec[:1]
        )

    def render(self) -> Any:
        pixels = self._seen[0].get("pixels", None)
        if pixels is not None and pixels.dtype is torch.uint8:
            return pixels[0].numpy(force=True)
        return self._copies[0].render() if hasattr(self._copies[0], "render") else None

    def close(self, *, raise_if_closed: bool = True) -> None:
        for copy in self._copies:
            copy.close(raise_if_closed=False)
        super().close(raise_if_closed=raise_if_closed)


class _GuardResets(envs.Transform):
    """Keeps a reset from harming the step before it, or the copies that go on."""

    def __init__(self, env: envs.EnvBase) -> None:
        super().__init__()
        self._check = ResetCheck(_base_of(env), env.batch_size, 'the entry "_reset"')

    def _call(self, entries: TensorDictBase) -> TensorDictBase:
        return entries.clone()  # a reset may write into the tensors that the step returned

    def _reset_env_preprocess(self, given: TensorDictBase | None) -> TensorDictBase | None:
        if given is not None and "_reset" in given:
            self._check.before(given["_reset"])
        return given

    def _reset(self, _: TensorDictBase, first: TensorDictBase) -> TensorDictBase:
        self._check.after()
        return self._call(first)


class _EntryTranslator(Translator):
    """Takes one copy's TensorDict, or a dictionary. Several actions come back as a TensorDict."""

    def __init__(self, observed: dict[Any, TensorSpec], actions: Composite) -> None:
        self._observed, self._actions = observed, actions

    def keep_only(self, keys: list[Any]) -> None:
        self._observed = {key: self._observed[key] for key in keys if key in self._observed}

    def encode(self, observation: Any, info: Any, action_mask: Any) -> TensorDictBase:
        is_named = isinstance(observation, Mapping | TensorDictBase)
        given = TensorDict(
            dict(observation.items()) if is_named else {next(iter(self._observed)): observation}
        )
        given.update({} if action_mask is None else {"action_mask": action_mask})
        for key, spec in self._observed.items():
            if key not in given or given[key].shape != spec.shape:
                raise ValueError(f"act needs the entry {key!r}, with the shape {list(spec.shape)}.")
        return TensorDict({key: given[key].to(spec.dtype)[None] for key, spec in self._observed.items()}, [1])

    def cast(self, tensordict: TensorDictBase) -> None:
        for key, spec in self._actions.items(True, True):
            tensordict.set(key, tensordict.get(key).to(spec.dtype))

    def decode(self, tensordict: TensorDictBase) -> Any:
        actions = _fitted(tensordict, self._actions)[0]
        keys = list(actions.keys(True, True))
        return actions[keys[0]] if len(keys) == 1 else actions


def _fitted(tensordict: TensorDictBase, specs: Composite) -> TensorDictBase:
    """Select the actions, clipped to their bounds and in their specs' types."""

    def fit(action: Tensor, spec: TensorSpec) -> Tensor:
        action = action.to(spec.dtype, copy=True)
        return (
            action.clamp(spec.space.low, spec.space.high) if isinstance(spec, BoundedContinuous) else action
        )

    actions = tensordict.select(*specs.keys(True, True))
    return actions.update({key: fit(actions[key], spec) for key, spec in specs.items(True, True)})


def _only(spec: Composite, keys: list[Any]) -> dict[str, Any]:
    for key in [key for key in spec.keys(True, True) if key not in keys]:
        del spec[key]
    return {
        name: part for name, part in spec.items() if not (isinstance(part, Composite) and part.is_empty())
    }


def _is_reported(key: Any) -> bool:
    return key in SUCCESS or (isinstance(key, tuple) and key[0] == "info")


def _device_of(env: envs.EnvBase) -> torch.device:
    return env.device or env.full_action_spec[env.action_keys[0]].device or torch.device("cpu")


def _transforms(env: envs.EnvBase, kind: Any) -> Iterator[Any]:
    return (part for part in env.modules() if isinstance(part, kind))


def _base_of(env: envs.EnvBase) -> envs.EnvBase:
    return _base_of(env.base_env) if isinstance(env, envs.TransformedEnv) else env


def _require_supported(env: envs.EnvBase) -> None:
    base = _base_of(env)
    if isinstance(base, envs.GymWrapper) and "NEXT_STEP" in str(getattr(base, "autoreset_mode", "")):
        raise ValueError(
            "TorchRL's wrapper of a vector environment in NEXT_STEP mode loses each final observation, and "
            "adds a false step. Return the Gymnasium environment itself."
        )
    if _resets_itself(env) and any(part.max_steps for part in _transforms(env, envs.StepCounter)):
        raise ValueError(
            "StepCounter(max_steps) would end an episode, but a simulator that resets itself would play on. "
            "Set the simulator's own time limit instead."
        )
    if "done" not in env.done_keys:
        raise ValueError(f'The environment needs a "done" at the root, but has only {env.done_keys}.')
    if (shape := env.full_done_spec["done"].shape[env.ndim :]).numel() != 1:
        raise ValueError(f'"done" must be one flag for each copy, but has the shape {list(shape)} for each.')
    for key in () if _has_sole_reward(env) else env.reward_keys:
        shape = env.full_reward_spec[key].shape[env.ndim :]
        if (
            isinstance(key, str)
            or key[1:] != ("reward",)
            or key[0] not in env.full_action_spec
            or shape[1:] != (1,)
        ):
            raise ValueError(
                f"The reward {key!r} has the shape {list(shape)} for each copy. Give one number, or give "
                'each group of agents a "reward" of the shape [agents, 1] beside its actions.'
            )


def _has_sole_reward(env: envs.EnvBase) -> bool:
    return sum(spec.shape[env.ndim :].numel() for spec in env.full_reward_spec.values(True, True)) <= 1


def _resets_itself(env: envs.EnvBase) -> bool:
    """Whether the step that ends an episode shows blanks, or the next one's start, and not its own end."""
    is_marked = vars(env).get("_torchrl_native_autoreset")  # by the wrappers of Isaac Lab and mjlab
    return bool(is_marked or list(_transforms(env, envs.AutoResetTransform)))
