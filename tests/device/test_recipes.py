"""A short run of each recipe and collector on a device, and its way from one device to another."""

import dataclasses
import sys

import pytest
import torch
import vmas  # noqa: F401  (it prints a notice, which must not count as a run's)
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.envs import PendulumEnv, StepCounter, check_env_specs

from objectives.cli import main
from objectives.recipes import ppo
from objectives.recipes.ppo import MAPPOConfig, load_policy, make_actor
from objectives.recipes.run import Run, load_checkpoint
from objectives.recipes.run.restoring import RandomState, restore
from objectives_envs import make_env
from tests.device.tools import devices, never_waiting
from tests.envs.tasks import TAXI, VAULT
from tests.envs.test_golf import golf, mean_return
from tests.envs.test_vmas import check_own_stream
from tests.recipes.grpo.conftest import Folder
from tests.recipes.ppo import helpers
from tests.recipes.ppo.test_collection import isolated as isolated
from tests.recipes.ppo.test_collection import run
from tests.recipes.ppo.test_update import CHANGING, assert_same_run, forbid_waits_inside_epochs

WIDE = {"num_envs": 16}  # few steps, since each launches hundreds of kernels
RUNS = {
    "golf": CHANGING | WIDE | {"trace": True},
    "tanh, bf16": {"tanh": True, "bf16": True, "entropy_coef": 0.01, "trace": True} | WIDE,
    "gymnasium": {"env": "Pendulum-v1", "normalize_values": True, "kl_coef": 0.1},
    "masks, lstm": {"env": TAXI, "env_kwargs": {"max_episode_steps": 20}, "memory": "lstm"},
    "pettingzoo, gru": {"config_class": MAPPOConfig, "env": "examples/rockfall.py:Rockfall", "memory": "gru"},
    "images": {"env": VAULT},
    "vmas": {"config_class": MAPPOConfig, "env": "vmas:balance", "env_kwargs": {"max_steps": 5}} | WIDE,
}


def config(out, device, **options):
    return helpers.tiny(out, device=str(device), anneal_lr=False, **options)


def cut_short(whole, out):
    """The same run, which has done two of its three iterations."""
    ppo.train(dataclasses.replace(whole, out=out, frames=128))
    return dataclasses.replace(whole, out=out)


@pytest.mark.parametrize("name", RUNS)
def test_ppo_runs_and_resumes(device, tmp_path, capsys, name):
    whole = config(tmp_path / "whole", device, **RUNS[name])
    ppo.train(whole)
    ppo.train(cut_short(whole, tmp_path / "cut"), resume=True)
    notes = capsys.readouterr().err.splitlines()
    assert len(notes) == (name == "vmas") and all("restart" in line for line in notes)
    same_rows = 2 if name == "vmas" else 3  # its episodes in flight restart
    found, expected = (helpers.rows(tmp_path / folder) for folder in ("cut", "whole"))
    assert len(found) == 3
    torch.testing.assert_close(found[:same_rows], expected[:same_rows], rtol=1e-3, atol=1e-4)


def test_a_torch_environment_trains_with_no_copy_of_a_rollout_to_the_host(device, tmp_path):
    copied = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if "copy" in function.__name__ and isinstance(result, torch.Tensor) and result.is_cpu:
                copied.extend(x.shape for x in args if isinstance(x, torch.Tensor) and not x.is_cpu)
            return result

    def pendulum(device):
        return PendulumEnv(device=device).append_transform(StepCounter(3))

    sizes = {"num_envs": 37, "frames_per_batch": 37 * 5, "minibatch_size": 37 * 5, "frames": 2 * 37 * 5}
    with Watch(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "audit", lambda *_: copied.clear())  # it looks at the first batch on the host
        ppo.train(config(tmp_path, device, env=pendulum, **sizes))
    assert copied and not [shape for shape in copied if shape.numel() % (37 * 5) == 0]


@pytest.mark.parametrize("name", ["golf", "gymnasium", "vmas"])
def test_ppo_needs_no_float64(device, without_float64, tmp_path, name):
    ppo.train(cut_short(config(None, device, **RUNS[name]), tmp_path), resume=True)
    assert len(helpers.rows(tmp_path)) == 3


@pytest.mark.parametrize("name", ["golf", "gymnasium", "vmas"])
@pytest.mark.parametrize("way", ["to the cpu", "from the cpu", "to another index"])
def test_a_run_goes_on_elsewhere(device, tmp_path, name, way):
    first = devices(device.type)[0]
    before, after = {"to the cpu": (device, "cpu"), "from the cpu": ("cpu", device)}.get(way, (device, first))
    cut_short(config(None, before, **RUNS[name]), tmp_path)
    assert main(["resume", str(tmp_path), "--frames", "192", "--device", str(after)]) == 0
    assert len(helpers.rows(tmp_path)) == 3


def test_what_a_run_saves_opens_without_its_device(device, tmp_path):
    ppo.train(config(tmp_path, device, tanh=True))
    places = set()
    saved = torch.load(tmp_path / "policy.pt", map_location=lambda data, place: places.add(place) or data)
    assert places == {"cpu"}
    torch.testing.assert_close(saved, load_policy(tmp_path).state_dict())
    seen = make_env("golf").reset()["observation"][0]
    found, expected = (load_policy(tmp_path, device=str(d)).act(seen) for d in (device, "cpu"))
    torch.testing.assert_close(found.cpu(), expected)


def test_the_random_state_is_that_of_the_runs_own_device(device):
    first = devices(device.type)[0]
    state = RandomState(device).state_dict()
    expected = torch.rand(5, device=device).cpu()
    RandomState(first).load_state_dict(state)
    assert torch.equal(torch.rand(5, device=first).cpu(), expected)


def test_a_resumed_optimiser_keeps_the_tensor_of_its_rate(device):
    """A captured graph reads that very tensor."""

    def adam(rate):
        return torch.optim.Adam([torch.zeros(3, device=device, requires_grad=True)], lr=rate, fused=True)

    optimizer = adam(rate := torch.tensor(0.5, device=device))
    restore({"optimizer": optimizer}, {"optimizer": adam(torch.tensor(0.25)).state_dict()}, edited=[])
    assert optimizer.param_groups[0]["lr"] is rate and rate.item() == 0.25


@pytest.mark.parametrize("trace", [False, True])
def test_an_epoch_never_waits_even_after_a_resume(device, tmp_path, monkeypatch, trace):
    ppo.train(whole := config(tmp_path / "plain", device, **CHANGING))
    ppo.train(watched := dataclasses.replace(whole, out=tmp_path / "watched", trace=trace, frames=64))
    calls = forbid_waits_inside_epochs(monkeypatch, lambda: never_waiting(device))
    ppo.train(dataclasses.replace(watched, frames=192), resume=True)
    assert len(calls) == 2
    assert_same_run(watched.out, whole.out, rtol=1e-2, atol=1e-3)


def test_a_captured_update_follows_the_rate_after_a_resume(device, on_cuda, tmp_path, monkeypatch):
    for name, options in {"plain": {}, "captured": {"trace": True, "compile": True}}.items():
        first = helpers.tiny(tmp_path / name, device=str(device), frames=64, **CHANGING, **options)
        ppo.train(first)
        if options:
            forbid_waits_inside_epochs(monkeypatch, lambda: never_waiting(device))
        ppo.train(dataclasses.replace(first, frames=320), resume=True)
    assert_same_run(tmp_path / "captured", tmp_path / "plain", rtol=1e-2, atol=1e-3)


def test_workers_collect_for_a_learner_on_the_device(device, tmp_path):
    whole = config(None, device, tanh=True, collector="async", workers=1)
    ppo.train(cut_short(whole, tmp_path), resume=True)
    assert len(helpers.rows(tmp_path)) == 3 and load_checkpoint(tmp_path)["shared"]["policy"]["version"] == 3


def test_ray_actors_collect_for_a_learner_on_the_device(device, tmp_path, isolated):
    options = [*helpers.flags(out=tmp_path, device=device, collector="ray", workers=1, frames=128), "--tanh"]
    program = (
        f"from tests.device.tools import devices; devices({device.type!r}); from objectives.cli import main; "
        f"exit(main(['train', 'ppo', *{options}]) or main(['resume', {str(tmp_path)!r}, '--frames=192']))"
    )
    done = run(*isolated, sys.executable, "-c", program)
    assert done.returncode == 0, done.stderr
    assert len(helpers.rows(tmp_path)) == 3


@pytest.mark.parametrize("name", ["golf", "Pendulum-v1"])
def test_a_squashed_actor_can_be_moved(device, name):
    env = make_env(name, num_envs=3)
    actor, seen = make_actor(env, tanh=True), env.reset()
    expected = actor(seen.clone())
    torch.testing.assert_close(actor.to(device)(seen.to(device)).cpu().to_dict(), expected.to_dict())
    torch.testing.assert_close(actor.cpu()(seen.clone()).to_dict(), expected.to_dict())


def test_vmas_keeps_to_its_own_random_stream(device):
    check_own_stream(device)


def test_golf_plays_after_a_move(device):
    env = golf(200).to(device)
    check_env_specs(env)
    assert mean_return(env, env.scripted_policy) > 24


GRPO_RUNS = {
    "kl": ["--kl-coef", "0.05", "--kl-target", "0.01"],
    "async, bf16": ["--collector", "async", "--bf16", "--kl-coef", "0.01", "--kl-in", "reward"],
    "adapter": ["--lora-rank", "2", "--dtype", "bfloat16", "--kl-coef", "0.01", "--refill"],
}


@pytest.mark.parametrize("name", GRPO_RUNS)
def test_grpo_runs_and_resumes(device, train, name):
    whole, cut = (train("--device", device, *GRPO_RUNS[name], "--steps", steps) for steps in (3, 2))
    assert main(["resume", str(cut.path), "--steps", "3"]) == 0
    steps = 2 if "async" in name else 3  # a run's last step has sampled nothing ahead
    found, expected = ({k: v[:steps] for k, v in run.metrics.items()} for run in (cut, whole))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    assert main(["resume", str(cut.path), "--steps", "4", "--device", "cpu"]) == 0
    assert Folder(cut.path).metrics["iteration"] == [1, 2, 3, 4]


def test_grpo_needs_no_float64(device, without_float64, train):
    assert len(set(train("--device", device, *GRPO_RUNS["kl"]).metrics["kl_coef"])) > 1


def test_grpo_learns_with_its_sampler_on_another_device(device, train):
    elsewhere = ["--collector", "async", "--sampler-device", devices(device.type)[0]]
    assert train("--steps", 15, "--device", device, *elsewhere).summary["eval_return"] > 0.8


def test_a_batch_from_the_samplers_device_has_arrived_before_it_is_used_or_saved(device, train):
    """A copy to the host that does not block is waited for only on the current GPU."""
    blocked = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if operator is torch.ops.aten._to_copy.default and result.is_cpu and not args[0].is_cpu:
                blocked.append(not kwargs.get("non_blocking"))
            return result

    small = ["--steps=2", "--max-new-tokens=1", "--eval-prompts=1", "--checkpoint-seconds=0"]
    with Copies():
        train(*small, "--collector=async", "--sampler-device", device)
    assert blocked and all(blocked)
