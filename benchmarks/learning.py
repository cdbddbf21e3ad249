"""Check that the command learns: run it as a user would, and hold each result to its bar.

python benchmarks/learning.py                 # every check
python benchmarks/learning.py golf cartpole   # some of them
"""

import argparse
import csv
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from objectives.recipes.ppo import episode_returns, load_policy
from objectives_envs import make_env

COMMAND = (sys.executable, "-m", "objectives")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2")
CARTPOLE = ("ppo", "--env", "CartPole-v1", "--frames", "150000")
TIC_TAC_TOE = ("ppo", "--env", "pettingzoo.classic.tictactoe_v3:env")
SEEDS = (0, 1, 2)


def train(out: Path, *options: str, command: Sequence[str] = COMMAND) -> dict[str, Any]:
    """The run's summary, with the whole command's wall-clock time as ``wall``."""
    start = time.perf_counter()
    arguments = [*command, "train", *options, "--out", str(out), "--no-progress"]
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    return summary(out) | {"wall": time.perf_counter() - start}


def summary(out: Path) -> dict[str, Any]:
    return json.loads((out / "summary.json").read_text())


def verdict(name: str, found: str, met: bool) -> bool:
    print(f"{name:<26} {found:<84} {'met' if met else 'MISSED'}", flush=True)
    return met


def reaches(bar: float, name: str, result: dict[str, Any]) -> bool:
    found = f"eval_return {result['eval_return']:.1f} (bar {bar}) in {result['wall']:.0f} s"
    return verdict(name, found, result["eval_return"] >= bar)


def golf(root: Path) -> list[bool]:
    env = make_env("golf", num_envs=10_000, seed=0)
    chance, scripted = (
        episode_returns(env, act).mean().item() for act in (env.rand_action, env.scripted_policy)
    )
    results = []
    for seed in SEEDS:
        result = train(root / str(seed), "ppo", "--seed", str(seed))
        share = (result["eval_return"] - chance) / (scripted - chance)
        found = f"{share:.1%} of the way from {chance:.2f} to {scripted:.2f} (bar 90%)"
        found += f" in {result['wall']:.0f} s (bar 120)"
        results.append(verdict(f"golf, seed {seed}", found, share >= 0.9 and result["wall"] < 120))
    return results


def cartpole(root: Path) -> list[bool]:
    return [
        reaches(475, f"CartPole, seed {s}", train(root / str(s), *CARTPOLE, "--seed", str(s))) for s in SEEDS
    ]


def tic_tac_toe(root: Path) -> list[bool]:
    return [beats_chance(root / str(seed), seed) for seed in SEEDS]


def beats_chance(root: Path, seed: int) -> bool:
    from pettingzoo.classic import tictactoe_v3

    result = train(root, *TIC_TAC_TOE, "--seed", str(seed))
    policy, game, chance, outcomes = load_policy(root), tictactoe_v3.env(), random.Random(0), []
    for number in range(1000):
        game.reset()
        ours = game.possible_agents[number % 2]
        while not any(game.terminations.values()):
            seen = game.observe(game.agent_selection)
            is_ours = game.agent_selection == ours
            game.step(policy.act(seen) if is_ours else chance.choice(seen["action_mask"].nonzero()[0]))
        outcomes.append(game.rewards[ours])
    found = (
        f"{outcomes.count(1)} won and {outcomes.count(-1)} lost of 1,000 (bar 20) in {result['wall']:.0f} s"
    )
    return verdict(f"tic-tac-toe, seed {seed}", found, outcomes.count(-1) <= 20)


def mappo(root: Path) -> list[bool]:
    result = train(root, "mappo", "--env", "vmas:balance")
    before, after = result["eval_return_before"], result["eval_return"]
    errors = (after - before) / math.hypot(result["eval_return_before_stderr"], result["eval_return_stderr"])
    found = f"{before:.1f} to {after:.1f}, {errors:.1f} standard errors (bar 5) in {result['wall']:.0f} s"
    return [verdict("MAPPO, balance", found, errors >= 5)]


def torchrun(root: Path) -> list[bool]:
    return [
        reaches(475, "CartPole, torchrun", train(root, *CARTPOLE, command=(*TORCHRUN, "-m", "objectives")))
    ]


def asynchronous(root: Path) -> list[bool]:
    return [reaches(475, "CartPole, async", train(root, *CARTPOLE, "--collector", "async"))]


def ray(root: Path) -> list[bool]:
    return [reaches(475, "CartPole, Ray", train(root, *CARTPOLE, "--collector", "ray"))]


def rows(out: Path) -> list[dict[str, str]]:
    """The metrics, but for the clock."""
    if not (out / "metrics.csv").exists():
        return []
    with (out / "metrics.csv").open(newline="") as file:
        return [row | {"seconds": ""} for row in csv.DictReader(file)]


def kills(root: Path) -> list[bool]:
    """The default job, killed ten times. It saves often, so that kills also land inside a save."""
    whole, broken = root / "whole", root / "broken"
    expected = train(whole, "ppo")
    iterations, moments = len(rows(whole)), random.Random(0)
    command = [*COMMAND, "train", "ppo", "--out", str(broken), "--no-progress", "--checkpoint-seconds", "0.5"]
    for row in sorted(moments.sample(range(1, iterations - 5), 10)):
        with subprocess.Popen(command) as process:
            target = max(row, len(rows(broken)) + 1)
            while len(rows(broken)) < target and process.poll() is None:
                time.sleep(0.02)
            time.sleep(moments.uniform(0, 0.3))
            if process.poll() is not None:
                return [
                    verdict("ten kills", f"the job ended by itself, with status {process.returncode}", False)
                ]
            process.kill()
        command = [*COMMAND, "resume", str(broken)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    final, same_rows = summary(broken)["eval_return"], rows(broken) == rows(whole)
    found = f"eval_return {final}, unbroken {expected['eval_return']}; rows equal: {same_rows}"
    return [verdict("ten kills", found, final == expected["eval_return"] and same_rows)]


CHECKS: dict[str, Callable[[Path], list[bool]]] = {
    check.__name__: check
    for check in (golf, cartpole, tic_tac_toe, mappo, torchrun, asynchronous, ray, kills)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    parser.add_argument("--out", type=Path, help="keep the run folders here")
    args = parser.parse_args()
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"there is no check {unknown.pop()}; choose from {', '.join(CHECKS)}")
    with tempfile.TemporaryDirectory() as scratch:
        met = [
            ok for name in args.checks or CHECKS for ok in CHECKS[name]((args.out or Path(scratch)) / name)
        ]
    raise SystemExit(0 if all(met) else 1)
