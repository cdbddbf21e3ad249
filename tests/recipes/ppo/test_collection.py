"""The recipe in several processes. Everything stays on the loopback interface."""

import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from tensordict import TensorDict

from objectives import Rescore, Steps
from objectives.recipes.ppo import Staleness, build_loss, make_actor, rollout_metrics, train
from objectives.recipes.ppo.policy import Policy
from objectives.recipes.run import RunError, load_checkpoint
from objectives_envs import make_env
from tests.envs.tasks import VAULT
from tests.recipes.ppo.helpers import IN_ROUNDS, ROOT, faulty, flags, rows, tiny, wait_until

COMMAND = [sys.executable, "-m", "objectives"]
OPTIONS = {"frames": 640, "kl_target": 1e-5}
# Ray looks for its own address on the network, so it runs where there is none.
NO_NETWORK = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run(*command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=False)


@pytest.fixture(scope="module")
def in_process(tmp_path_factory):
    return rows(train(tiny(tmp_path_factory.mktemp("sync"), **OPTIONS))["out"])


@pytest.fixture
def isolated():
    if sys.platform != "linux" or run(*NO_NETWORK, "true").returncode:
        pytest.skip("needs permission for unshare -n")
    local = ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0", "RAY_USAGE_STATS_ENABLED=0"]
    # At Ray's own niceness of 15, an actor can take minutes to import torch beside the other tests.
    return [*NO_NETWORK, "env", *local, "RAY_worker_niceness=0"]


def ages_of(folder, in_process):
    """Each batch's age, in a run that must report what one without workers does."""
    found = rows(folder)
    assert list(found[0]) == list(in_process[0]) and len(found) == len(in_process)
    return [row["policy_age"] for row in found]


def test_without_workers_no_step_is_stale(in_process):
    assert {row["policy_age"] for row in in_process} == {0}


def test_stale_steps_are_weighted_by_the_policy_that_took_them_or_dropped(tmp_path):
    config = tiny(tmp_path, env="CartPole-v1", collector="async", max_age=2, entropy_coef=0.0)
    actor = make_actor(make_env("CartPole-v1"))
    policy = Policy(actor, None)  # on observations of 0 the present policy is uniform
    policy.version += 5
    taken = torch.tensor([0.8, 0.4, 0.1, 0.5])  # the probability of action 0 when it was taken
    rollout = TensorDict(
        observation=torch.zeros(4, 4),
        logits=torch.stack([taken, 1 - taken], -1).log(),
        action=torch.zeros(4, dtype=torch.long),
        policy_version=torch.tensor([5, 4, 3, 2]),
        advantage=torch.tensor([1.0, 10.0, 100.0, 1000.0]),
        next={"done": torch.zeros(4, 1, dtype=torch.bool), "episode_return": torch.zeros(4, 1)},
        batch_size=[4],
    )
    rollout = Rescore(actor)(Staleness(config, policy, actor, Steps())(rollout))
    out = build_loss(config, actor, None, None, Steps())(rollout)
    assert out["total"].item() == pytest.approx(-(0.5 / 0.8 + 10 * 0.5 / 0.4 + 100 * 2) / 3)
    metrics = rollout_metrics(rollout, None)
    assert metrics["policy_age"] == 1.5 and metrics["num_stale_dropped"] == 1


def test_worker_processes_report_the_same_metrics(tmp_path, in_process, capsys, monkeypatch):
    monkeypatch.setenv("RUN_FOLDER", str(tmp_path))
    train(tiny(tmp_path, env=IN_ROUNDS, collector="async", workers=2, trace=True, **OPTIONS))
    ages = ages_of(tmp_path, in_process)
    assert ages[:2] == [0, 1] and all(0 <= age <= 3 for age in ages)
    wait_until(lambda: not multiprocessing.active_children(), "a worker outlives the run")
    assert "audit" not in capsys.readouterr().err


def test_ray_actors_report_the_same_metrics(tmp_path, in_process, isolated):
    options = flags(out=tmp_path, env=IN_ROUNDS, collector="ray", workers=2, **OPTIONS)
    done = run(*isolated, f"RUN_FOLDER={tmp_path}", *COMMAND, "train", "ppo", *options)
    printed = re.sub(r".*TorchRL support for torch<.*\n.*\n", "", done.stderr)  # on import, with an old torch
    assert done.returncode == 0 and "warning" not in printed.lower(), done.stderr
    ages = ages_of(tmp_path, in_process)
    assert ages[:2] == [0, 1]
    # Each actor starts anew with the weights that its last batch gave. Either may then deliver first.
    assert all(ages[i : i + 2] in ([1, 1], [0, 2]) for i in range(2, len(ages), 2)), ages


def test_a_ray_address_where_nothing_listens_is_refused_at_once(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(RunError, match=f"cannot reach Ray at {address}"):
            train(tiny(tmp_path / "run", collector="ray", ray_address=address))
    assert not (tmp_path / "run").exists()


def test_two_ranks_share_one_folder_and_equal_normalisers(tmp_path, in_process):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [sys.executable, *torchrun, "-m", "objectives", "train", "ppo", *flags(out=tmp_path, **OPTIONS)]
    done = run("env", "GLOO_SOCKET_IFNAME=lo", *command)
    assert done.returncode == 0 and len(done.stdout.splitlines()) == 1, done.stderr
    assert "audit" not in done.stderr
    found = rows(tmp_path)
    assert list(found[0]) == list(in_process[0]) and len(found) == len(in_process)
    assert all(row["num_valid"] + row["num_mask_sample_filtered"] == 64 for row in found)

    first, second = load_checkpoint(tmp_path)["per_rank"]
    assert not torch.equal(first["env"]["to_hole"], second["env"]["to_hole"])
    assert first["normalize"]["observations.count"] == 640
    for name in first["normalize"].keys() - {"rewards.discounted"}:
        assert torch.equal(first["normalize"][name], second["normalize"][name])
    with pytest.raises(RunError, match="had 2 processes"):
        train(tiny(tmp_path, **OPTIONS), resume=True)


def test_a_worker_that_dies_ends_the_run_with_a_message(tmp_path):
    with pytest.raises(RunError, match=r"a collection worker failed.*objectives resume"):
        train(tiny(tmp_path, env=faulty("Dies"), collector="async", workers=1, frames=6400))
    assert not multiprocessing.active_children()


def test_ctrl_c_reaches_the_workers_too_and_still_saves(tmp_path):
    command = [
        *COMMAND,
        "train",
        "ppo",
        *flags(out=tmp_path, collector="async", workers=1, frames=10**9),
        "--no-trace",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            while process.poll() is None and not ((tmp_path / "metrics.csv").exists() and rows(tmp_path)):
                time.sleep(0.05)
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            message = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in message, message
    assert load_checkpoint(tmp_path)["iteration"] == len(rows(tmp_path))


def test_workers_carry_the_memory_and_obey_the_mask(tmp_path, capsys):
    train(
        tiny(
            tmp_path,
            env=VAULT,
            memory="gru",
            slice_length=2,
            collector="async",
            workers=1,
            epochs=1,
            minibatch_size=64,
        )
    )
    assert (
        all(abs(row["kl_approx"]) < 1e-6 for row in rows(tmp_path)) and "audit" not in capsys.readouterr().err
    )
