"""The public names, signatures, output keys and flags. `python -m tests.test_surface` pins new ones."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest

import objectives as o
from objectives.recipes.grpo import GRPOConfig
from objectives.recipes.ppo import MAPPOConfig, PPOConfig
from tests.actors import build_tokens

PINNED = Path(__file__).parent / "data" / "surface.txt"
MODULES = ["objectives", "objectives.lm", "objectives.testing", "objectives.compat", "objectives.recipes.ppo"]
MODULES += ["objectives.recipes.grpo", "objectives_envs", "objectives_envs.text", "objectives.compat.trl"]


def shown(default):
    return (
        type(default).__name__ + "()"
        if isinstance(default, o.Layout)
        else re.sub(r" at 0x\w+", "", repr(default))
    )


def arguments(name, function):
    """A line for each, so that a new argument adds a line and changes none."""
    yield name
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        if not p.name.startswith("_") and p.name != "self":
            place = "keyword" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f"position {position}"
            yield f"{name}({p.name}{'' if p.default is p.empty else '=' + shown(p.default)}), {place}"


def members(name, kind):
    yield from (
        arguments(name, kind.__init__)
        if inspect.isfunction(kind.__init__) and not getattr(kind, "_is_protocol", 0)
        else [name]
    )
    for base in (base for base in kind.__mro__ if base.__module__.startswith("objectives")):
        for key, member in vars(base).items():
            if key == "__call__" or not key.startswith("_"):
                if inspect.isfunction(member):
                    yield from arguments(f"{name}.{key}", member)
                elif isinstance(member, property):
                    yield f"{name}.{key}"


def surface():
    lines = set()
    for module in map(importlib.import_module, MODULES):
        for key in module.__all__:
            name, thing = f"{module.__name__}.{key}", getattr(module, key)
            if thing in (PPOConfig, MAPPOConfig, GRPOConfig):
                flags = [f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(thing)]
                lines |= {name, *(f"objectives train {thing.recipe} {flag}" for flag in flags)}
            elif inspect.isclass(thing):
                lines |= set(members(name, thing))
            else:
                lines |= set(arguments(name, thing)) if inspect.isfunction(thing) else {name}
    setup = build_tokens()
    options = {"entropy_coef": 0.1, "kl": o.KL(0.1), "filters": [o.LogProbError(2.0)], "layout": setup.layout}
    return lines | {
        f"output {key}" for key in o.ppo(setup.actor, setup.critic, **options)(setup.batch).to_dict()
    }


def test_the_public_surface_is_the_pinned_one():
    pytest.importorskip("trl")
    pinned, found = set(PINNED.read_text().splitlines()), surface()
    assert sorted(pinned - found) == [], "Programs rely on these. Keep them working."
    assert sorted(found - pinned) == [], "Make these private, or pin them: python -m tests.test_surface"


if __name__ == "__main__":
    PINNED.write_text("\n".join(sorted({*PINNED.read_text().splitlines(), *surface()})) + "\n")
