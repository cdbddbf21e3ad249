"""Opens the pickles and state_dicts of earlier releases. No other module knows how those looked.

A pickle names the module of each class, and holds each object's attributes. `MOVED` is for a class that is
now elsewhere, `ADDED` for an attribute that old objects lack, `UPGRADES` for any other change of an object,
and `STATE_DICTS` for a change of its state_dict. `objectives` imports this module, so a plain `torch.load`
uses these tables.

Classes are named by a path from which they can be imported today. This module imports none of them, since
some need an extra. It attaches a class's upgrade when the module in that path has been imported.
"""

import copy
import functools
import math
import pkgutil
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch


class Dropped:
    """Stands in for a cache that an old pickle holds, until the upgrade of its owner removes it."""


_DROPPED = f"{__name__}.Dropped"
_FOLDED = {  # modules that were folders, and the files that these held
    "objectives.batch.metrics": "base extremes means",
    "objectives.functional.surrogates": "cispo clip dppo gmpo protocol reinforce sapo vespo",
}

MOVED = {
    # Format 1 of the first release.
    "objectives.compat.terms.Entropy": "objectives.EntropyTerm",
    "objectives.compat.terms.Penalty": "objectives.KLTerm",
    "objectives.compat.terms.Policy": "objectives.PolicyTerm",
    "objectives.compat.terms.Value": "objectives.ValueTerm",
    "objectives.correction.*": "objectives.terms.correction.*",
    "objectives.kl.*": "objectives.functional.kl.*",
    "objectives.layout.*": "objectives.batch.layout.*",
    "objectives.objective.Objective": "objectives.Objective",
    "objectives.rescore.Rescore": "objectives.Rescore",
    "objectives.scoring.drawn.*": _DROPPED,
    "objectives.scoring.heads._Categorical": _DROPPED,
    "objectives.scoring.heads._IndependentNormal": _DROPPED,
    "objectives.scoring.heads._Normal": _DROPPED,
    "objectives.scoring.heads._OneHot": _DROPPED,
    "objectives.scoring.heads._TanhNormal": _DROPPED,
    "objectives.scoring.joint.*": _DROPPED,
    "objectives.scoring.plan.*": _DROPPED,
    "objectives.scoring.written.*": _DROPPED,
    "objectives.surrogates.*": "objectives.functional.surrogates.*",
    # Small files that are now one.
    **{f"{module}.{file}.*": f"{module}.*" for module, files in _FOLDED.items() for file in files.split()},
    "objectives.loss.totals.Totals": "objectives.Totals",
    # The drop-ins for TorchRL's losses.
    "objectives.compat.hooks.*": "objectives.compat.torchrl.hooks.*",
    "objectives.compat.ppo.*": "objectives.compat.torchrl.ppo.*",
    # The networks of `make_actor` and `make_critic`.
    "objectives.recipes.ppo.body.*": "objectives.networks.body.*",
    "objectives.recipes.ppo.encoders.*": "objectives.networks.encoders.*",
    "objectives.recipes.ppo.heads._unscaled_if_absent": f"{__name__}._unscaled_if_absent",
    "objectives.recipes.ppo.heads.*": "objectives.networks.heads.*",
    "objectives.recipes.ppo.memory.*": "objectives.networks.memory.*",
    "objectives.recipes.ppo.networks.ActorNetwork": "objectives.networks.actor.ActorNetwork",
    "objectives.recipes.ppo.networks._AutocastTrunk": "objectives.networks.layers.AutocastTrunk",
    "objectives.recipes.ppo.networks._Critic": "objectives.networks.critic.CriticNetwork",
    "objectives.recipes.ppo.networks._Trunk": "objectives.networks.layers.Trunk",
    # What a policy from `load_policy` knows of its environment's spaces.
    "objectives_envs._fitting.*": "objectives_envs.gym._validation.*",
    "objectives_envs._groups.*": "objectives_envs.multi_agent._groups.*",
    "objectives_envs._masks.*": "objectives_envs.gym.masks.*",
    "objectives_envs._observations.*": "objectives_envs.gym.observations.*",
    "objectives_envs._seats.Seats": "objectives_envs.gym.slots.AgentSlots",
    "objectives_envs._spaces.*": "objectives_envs.gym.spaces.*",
    "objectives_envs.gym_batch.*": "objectives_envs.gym.batch.*",
}
"""The path that a pickle names, and today's. A `*` stands for any name in that module."""

ADDED: dict[str, dict[str, Any]] = {
    "objectives.advantages.GAE": {"value_norm": None},
    "objectives.advantages.OverlongPenalty": {"process_group": None},
    "objectives.advantages.Rescore": {"max_tokens": None},
    "objectives.advantages.TDError": {"value_norm": None},
    "objectives.advantages.TokenGAE": {"value_norm": None, "process_group": None},
    "objectives.batch.layout.Layout": {"old_kl": "old_kl", "ref_kl": "ref_kl"},
    "objectives.batch.layout.Tokens": {"position_ids": "position_ids", "episode_id": "episode_id"},
    "objectives.functional.value_norm.ValueNorm": {"marks_batches": False},
    "objectives.lm._shortcuts.Shortcuts": {"squash": None, "packs_under": None},
    "objectives.networks.actor.ActorNetwork": {"mask_keys": {}},
    "objectives.networks.layers.Trunk": {"activation": "tanh"},
    "objectives.recipes.ppo.policy.Policy": {"body": None},
    "objectives.terms.NLLTerm": {"action": None},
    "objectives.terms.PolicyTerm": {"coef": 1.0, "advantage": None},
    "objectives.terms.ValueTerm": {"value": None, "target": None, "value_norm": None, "max_loss": None},
}
"""For each class, the attributes that old objects may lack, with the values that keep their behaviour."""

UPGRADES: dict[str, Callable[[Any], None]] = {}
"""For each class, a function that changes an object in place. It is also given today's objects and copies."""


def _upgrades(path: str) -> Callable[[Callable[[Any], None]], Callable[[Any], None]]:
    return functools.partial(UPGRADES.setdefault, path)


@_upgrades("objectives.loss.objective.Objective")
def _objective(loss: Any) -> None:
    """The first release held the terms twice, and what it had worked out about the actor."""
    if "_terms" in vars(loss):
        loss.terms = {term.name: term for term in loss._terms} | dict(loss.terms.items())
        _drop(loss, "_terms", "_scorer", "_fastest_scorer", "_trunk")


@_upgrades("objectives.compat.torchrl.ClipPPOLoss")
@_upgrades("objectives.compat.torchrl.KLPENPPOLoss")
def _torchrl_loss(loss: Any) -> None:
    """The first release held an `Objective` among its caches."""
    _drop(loss, *[name for name in vars(loss) if name.startswith("_cache")])


@_upgrades("objectives.batch.layout.Steps")
def _steps(layout: Any) -> None:
    """Format 1 held a reward or a flag under the key as it was typed, which read the step before."""
    layout.__post_init__()


@_upgrades("objectives.filters.Drop")
def _drop_filter(part: Any) -> None:
    _drop(part, "reports")


@_upgrades("objectives.advantages.Rescore")
def _rescore(module: Any) -> None:
    _drop(module, "_scorer")


@_upgrades("objectives.advantages.TDError")
def _td_error(module: Any) -> None:
    vars(module).setdefault("key", module.out_keys[0])


@_upgrades("objectives.advantages.GDPO")
def _gdpo(module: Any) -> None:
    if hasattr(module, "_each"):
        vars(module).update(baseline=module._each.baseline, scale=module._each.scale, eps=module._each.eps)
        del module._each


@_upgrades("objectives.advantages.ReinforcePlusPlus")
def _reinforce_plus_plus(module: Any) -> None:
    if hasattr(module, "_centre"):
        vars(module)["baseline"] = getattr(module._centre, "baseline", None)
        del module._centre


@_upgrades("objectives.lm._shortcuts.Shortcuts")
def _shortcuts(shortcuts: Any) -> None:
    if vars(shortcuts).pop("returns_head_output", False):
        vars(shortcuts)["squash"] = sys.modules[type(shortcuts).__module__].Squash()


@_upgrades("objectives.lm.TokenScorer")
def _token_scorer(scorer: Any) -> None:
    """Format 1 held three settings under private names, and its first release had no value head."""
    held = vars(scorer)
    if "_entropy" in held:
        held.update(entropy=held.pop("_entropy"), balance_loss=held.pop("_balance", False))
        held["teacher_top_k"] = held.pop("_likeliest", 0) or None
        scorer.value_head = getattr(scorer, "value_head", None)


@_upgrades("objectives.lm.TokenSampler")
def _token_sampler(sampler: Any) -> None:
    if not hasattr(sampler, "stop"):
        prompt, mask = sampler.in_keys
        vars(sampler).update(prompt_key=prompt, prompt_mask_key=mask, stop=[], tokenizer=None)


@_upgrades("objectives.networks.heads.NormalHead")
def _normal_head(head: Any) -> None:
    """The first release kept no bounds, and did not clip its likeliest action."""
    if not hasattr(head, "bounds"):
        endless = torch.full_like(head.centre, math.inf)
        head.register_buffer("bounds", torch.stack([-endless, endless]), persistent=False)


@_upgrades("objectives.networks.heads.TanhHead")
def _tanh_head(head: Any) -> None:
    """The first release held the bounds as plain tensors, which did not move with the module."""
    for name in head.options.keys() - dict(head.named_buffers()):
        head.register_buffer(name, head.options[name], persistent=False)


@_upgrades("objectives_envs.gym.batch._GymTranslator")
@_upgrades("objectives_envs.multi_agent._groups.Group")
def _agent_slots(holder: Any) -> None:
    for old, new in {"_seats": "_slots", "seats": "slots"}.items():
        if old in vars(holder):
            vars(holder)[new] = vars(holder).pop(old)


def _unscaled_if_absent(head: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The first release scaled no dimension of an action if one lacked a bound, and saved no scaling."""
    endless = torch.full(head.shape, math.inf)
    for name, value in head._scaling(-endless, endless).items():
        if name in head.state_dict():
            state.setdefault(prefix + name, value)


STATE_DICTS: dict[str, Callable[..., None]] = {"objectives.networks.heads.NormalHead": _unscaled_if_absent}
"""For each class, a function that changes a state_dict in place before a module of that class loads it."""


def _drop(instance: Any, *names: str) -> None:
    for name in names:
        vars(instance).pop(name, None)


def _module_of(path: str) -> str:
    return path.rpartition(".")[0]


def _find_moved(module: str, name: str) -> Any:
    path = MOVED.get(f"{module}.{name}") or MOVED.get(f"{module}.*")
    if path is None or name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(":".join(path.replace("*", name).rsplit(".", 1)))


def _upgrade_when_unpickled(kind: Any, path: str) -> None:
    own = vars(kind).get("__setstate__")

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        inherited = getattr(super(kind, self), "__setstate__", vars(self).update)
        own(self, state) if own else inherited(state)
        held = {*state, *state.get("_modules", ()), *state.get("_parameters", ()), *state.get("_buffers", ())}
        vars(self).update(
            {name: copy.copy(old) for name, old in ADDED.get(path, {}).items() if name not in held}
        )
        if path in UPGRADES:
            UPGRADES[path](self)

    kind.__setstate__ = __setstate__


def _upgrade_when_loading(kind: Any, upgrade: Callable[..., None]) -> None:
    load = kind._load_from_state_dict

    def _load_from_state_dict(self: Any, state: dict[str, Any], prefix: str, *others: Any) -> None:
        upgrade(self, state, prefix)
        load(self, state, prefix, *others)

    kind._load_from_state_dict = _load_from_state_dict


def _attach(module: ModuleType) -> None:
    if module.__name__ in _FOLDED:  # Python imports a module only from a package
        vars(module)["__path__"] = []
    if module.__name__ in map(_module_of, MOVED):
        vars(module)["__getattr__"] = functools.partial(_find_moved, module.__name__)
    for path in {*ADDED, *UPGRADES, *STATE_DICTS}:
        if _module_of(path) == module.__name__:
            kind = getattr(module, path.rpartition(".")[2])
            _upgrade_when_unpickled(kind, path)
            if path in STATE_DICTS:
                _upgrade_when_loading(kind, STATE_DICTS[path])


class _Importer(MetaPathFinder, Loader):
    """Imports a module that the tables name as usual, or as an empty one if it is gone, and attaches them."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return ModuleSpec(name, self, is_package=True)
        spec.loader, spec.loader_state = self, spec.loader
        return spec

    def exec_module(self, module: Any) -> None:
        if (loader := module.__spec__.loader_state) is not None:
            module.__loader__ = module.__spec__.loader = loader
            loader.exec_module(module)
        _attach(module)


_MODULES = {_module_of(path) for path in (*MOVED, *ADDED, *UPGRADES, *STATE_DICTS)} | _FOLDED.keys()
for _imported in _MODULES & sys.modules.keys():
    _attach(sys.modules[_imported])
sys.meta_path.insert(0, _Importer())
