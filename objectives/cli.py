"""The ``objectives`` command: train, resume and evaluate."""

import argparse
import dataclasses
import importlib
import json
import logging
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from objectives._utils.extras import require
from objectives.recipes.run import Interrupted, RunConfig, RunError
from objectives.recipes.run.checkpoint import require_checkpoint
from objectives.recipes.run.errors import note
from objectives.recipes.run.files import read_json, without_nan
from objectives.recipes.run.threads import using_threads

# A recipe is a module with `train(config, *, resume)` and `evaluate(config)`, and the class of its options.
# Each is imported only when it is asked for, since each needs extras of its own.
_RECIPES = {
    "ppo": ("objectives.recipes.ppo", "PPOConfig"),
    "mappo": ("objectives.recipes.ppo", "MAPPOConfig"),
    "grpo": ("objectives.recipes.grpo", "GRPOConfig"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, print its result as a line of JSON, and return the exit status."""
    # TorchRL logs to stdout, which is for the result.
    logging.getLogger("torchrl").setLevel(os.environ.get("RL_LOGGING_LEVEL", "WARNING"))
    try:
        arguments = _parser().parse_args(argv)
        result = arguments.command(arguments)
    except Interrupted as stop:
        note(str(stop))
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        note("interrupted.")
        return 128 + signal.SIGINT
    except (RunError, ModuleNotFoundError) as error:
        note(f"error: {error}")
        return 1
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(without_nan(result)))
    return 0


def _train(arguments: argparse.Namespace) -> dict[str, Any]:
    module = _module(arguments.recipe)
    return module.train(_parse_options(arguments.recipe, arguments.options))


def _resume(arguments: argparse.Namespace) -> dict[str, Any]:
    config = _saved_config(arguments)
    if (path := arguments.folder / "summary.json").exists():
        summary, length = read_json(path), getattr(config, "frames", 0)
        done = summary.get("frames", length)
        if done == length or (done > length and arguments.frames is arguments.steps is None):
            note(f"{arguments.folder} has already finished. {_length_flag(config)} N makes it longer.")
            return {**summary, "out": str(arguments.folder)}
        require_checkpoint(arguments.folder)  # or the run would start over, on top of its results
    return _module(config.recipe).train(config, resume=True)


def _evaluate(arguments: argparse.Namespace) -> dict[str, Any]:
    config = _saved_config(arguments)
    with using_threads(config.threads):
        return _module(config.recipe).evaluate(config)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RunError(f"{message}. See {self.prog} --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="objectives", description="Train policies with PPO, MAPPO and the GRPO family.")
    commands = parser.add_subparsers(required=True)

    train = commands.add_parser("train", help="start a run")
    train.add_argument("recipe", choices=_RECIPES)
    train.add_argument("options", nargs=argparse.REMAINDER, default=[], help="see: train RECIPE --help")
    train.set_defaults(command=_train)

    resume = commands.add_parser("resume", help="continue a run from its last checkpoint")
    resume.add_argument("--frames", type=int, metavar="N", help="a new total for ppo or mappo")
    resume.add_argument("--steps", type=int, metavar="N", help="a new total for grpo")
    resume.set_defaults(command=_resume)
    evaluate = commands.add_parser("evaluate", help="measure the policy in a run's last checkpoint")
    evaluate.set_defaults(command=_evaluate)
    for command in (resume, evaluate):
        command.add_argument("folder", type=Path, metavar="DIR", help="the run folder")
        command.add_argument("--device", help="in place of the run's own")
        command.add_argument("--threads", type=int, metavar="N", help="in place of the run's own")
    evaluate.add_argument("--seed", type=int, help="in place of the run's own, for other episodes")
    return parser


def _module(recipe: str) -> ModuleType:
    return importlib.import_module(_RECIPES[recipe][0])


def _config_class(recipe: str) -> type[RunConfig]:
    return getattr(_module(recipe), _RECIPES[recipe][1])


def _parse_options(recipe: str, options: list[str]) -> RunConfig:
    program = f"objectives train {recipe}"
    # tyro keeps only the last of a repeated option, but each --reward is one more.
    repeated = _Parser(prog=program, add_help=False, allow_abbrev=False)
    repeated.add_argument("--reward", nargs="+", action="extend")
    repeated.add_argument("--reward-weights", "--reward_weights", nargs="+", action="extend")
    lists, options = repeated.parse_known_args(options)
    for name, values in vars(lists).items():
        options += [f"--{name.replace('_', '-')}", *values] if values else []
    try:
        return require("tyro", "train").cli(_config_class(recipe), args=options, prog=program)
    except SystemExit as stop:
        if not stop.code:  # --help
            raise
        raise RunError(f"the options cannot be read, as shown above. See {program} --help.") from None


def _saved_config(arguments: argparse.Namespace) -> RunConfig:
    path = arguments.folder / "config.json"
    saved = read_json(path)
    if str(saved.get("recipe")) not in _RECIPES:
        raise RunError(f"{path} names the recipe {saved.get('recipe')!r}, not one of {', '.join(_RECIPES)}.")
    config = _config_class(saved["recipe"]).from_json(saved)
    names = ("device", "threads", "seed", "frames", "steps")
    changes = {name: v for name in names if (v := getattr(arguments, name, None)) is not None}
    for name in changes.keys() - {field.name for field in dataclasses.fields(config)}:
        raise RunError(f"a {config.recipe} run has no --{name}. Its length is set by {_length_flag(config)}.")
    return dataclasses.replace(config, out=arguments.folder, **changes)


def _length_flag(config: RunConfig) -> str:
    return "--steps" if hasattr(config, "steps") else "--frames"
