"""The ``objectives`` command: train, resume, evaluate and plot."""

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

from objectives._utils.checks import BatchFault
from objectives._utils.extras import require
from objectives.recipes.run import Interrupted, RunConfig, RunError
from objectives.recipes.run.checkpoint import require_checkpoint
from objectives.recipes.run.config import flag
from objectives.recipes.run.errors import note
from objectives.recipes.run.files import read_json, without_nan
from objectives.recipes.run.folder import read_options
from objectives.recipes.run.plot import plot
from objectives.recipes.run.threads import using_threads
from objectives.recipes.run.watchdog import watching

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
        with watching():  # from the start, since only one rank may be unable to read the run's folder
            result = arguments.command(arguments)
    except Interrupted as stop:
        note(str(stop))
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        note("interrupted.")
        return 128 + signal.SIGINT
    except (RunError, BatchFault, ModuleNotFoundError) as error:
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
    extras = {name: value for name in ("best", "video") if (value := vars(arguments).pop(name))}
    config = _saved_config(arguments)
    if extras and config.recipe == "grpo":
        raise RunError(f"a grpo run has no {flag(next(iter(extras)))}.")
    with using_threads(config.threads):
        return _module(config.recipe).evaluate(config, **extras)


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
    resume.add_argument("--ray-address", metavar="HOST:PORT", help="in place of the run's own")
    resume.set_defaults(command=_resume)
    evaluate = commands.add_parser("evaluate", help="measure the policy in a run's last checkpoint")
    evaluate.set_defaults(command=_evaluate)
    for command in (resume, evaluate):
        command.add_argument("folder", type=Path, metavar="DIR", help="the run folder")
        command.add_argument("--device", help="in place of the run's own")
        command.add_argument("--threads", type=int, metavar="N", help="in place of the run's own")
        command.add_argument("--trust-code", action="store_true", help="run the code that the folder names")
        for name in ("--env", "--network"):
            command.add_argument(name, metavar="FILE.py:FUNCTION", help="your own copy of the run's code")
        command.add_argument(
            "--reward", nargs="+", action="extend", help="your own copy of the run's rewards"
        )
    evaluate.add_argument("--seed", type=int, help="in place of the run's own, for other episodes")
    evaluate.add_argument("--episodes", dest="eval_episodes", type=int, metavar="N", help="how many to play")
    evaluate.add_argument("--best", action="store_true", help="the best policy that --eval-every found")
    evaluate.add_argument("--video", type=Path, metavar="FILE", help="film an episode: .mp4, .webm or .gif")

    curves = commands.add_parser("plot", help="draw the curves of runs in one picture")
    curves.add_argument("folders", type=Path, nargs="+", metavar="DIR", help="the run folders")
    curves.add_argument("--out", type=Path, default="curves.png", metavar="FILE", help="default: curves.png")
    curves.add_argument("--column", metavar="NAME", help="of metrics.csv; by default return, or reward")
    curves.set_defaults(command=lambda given: plot(given.folders, given.out, column=given.column))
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
    folder, recipe = arguments.folder, read_options(arguments.folder).get("recipe")
    if str(recipe) not in _RECIPES:
        raise RunError(
            f"{folder / 'config.json'} names the recipe {recipe!r}, not one of {', '.join(_RECIPES)}."
        )
    if (episodes := getattr(arguments, "eval_episodes", None)) is not None and episodes < 1:
        raise RunError(f"--episodes must be 1 or more, but is {episodes}.")
    kind = _config_class(str(recipe))
    ignored, options = ("command", "folder", "trust_code"), {field.name for field in dataclasses.fields(kind)}
    given = {name: v for name, v in vars(arguments).items() if v is not None and name not in ignored}
    for name in given.keys() - options:
        advice = f" Its length is set by {_length_flag(kind)}." if name in ("frames", "steps") else ""
        raise RunError(f"a {recipe} run has no {flag(name)}.{advice}")
    if arguments.command is _evaluate and "ray_address" in options:
        given["ray_address"] = None  # it joins no cluster, so it need not trust one
    return kind.from_folder(folder, trust_code=arguments.trust_code, **given)


def _length_flag(config: RunConfig | type[RunConfig]) -> str:
    return "--steps" if hasattr(config, "steps") else "--frames"
