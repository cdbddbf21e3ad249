"""Runs across two machines, and what stops them."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from objectives.recipes.run import load_checkpoint
from tests.recipes.grpo.conftest import tiny  # noqa: F401
from tests.recipes.hosts import ADDRESSES, ROOT, two_hosts
from tests.recipes.ppo.helpers import flags, rows, wait_until

PPO = ["train", "ppo", *flags(out="run", checkpoint_seconds=1e6), "--no-trace"]

TASKS = '''
import os, pathlib, time
import gymnasium, numpy as np, torch
from units import STRIDE


class Walk(gymnasium.Env):
    """At its 40th step, in the third batch, it does what a file in the working folder says."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2), {}

    def step(self, action):
        self.steps += 1
        if self.steps == 40 and os.path.exists("raise"):
            raise OSError("no robot")
        while self.steps == 40 and os.path.exists("wait"):
            pathlib.Path("waiting").touch()
            time.sleep(0.01)
        return self.np_random.uniform(-1, 1, 2), STRIDE * float(action), self.steps % 5 == 0, False, {}


class Encoder(torch.nn.Module):
    def __init__(self, *args, **kwargs):
        super().__init__()
        self.layer = torch.nn.Linear(2, 3)

    def forward(self, observation):
        return STRIDE * self.layer(observation)
'''


def with_tasks(folder):
    folder.mkdir(exist_ok=True)
    (folder / "tasks.py").write_text(TASKS)
    (folder / "units.py").write_text("STRIDE = 2.0\n")
    return folder


def in_one_process(commands):
    """A script that runs them all, since importing takes longer than they do."""
    return f"from objectives.cli import main\nassert not any(map(main, {commands!r}))"


@pytest.fixture
def hosts():
    with two_hosts() as made:
        yield made


class Pair:
    """Two ranks, each in a folder of its own. Once the first has made `run`, the second can be shown it."""

    def __init__(self, hosts, root):
        self.hosts, self.folders, self.ranks = hosts, [with_tasks(root / name) for name in "ab"], []
        self.run = self.folders[0] / "run"

    def start(self, *arguments, second=(), hostname=None):
        self.ranks = [
            self.hosts.start_rank(0, self.folders[0], arguments),
            self.hosts.start_rank(1, self.folders[1], [*arguments, *second], hostname),
        ]
        return self

    def end(self):
        """Each rank's exit status, and what it printed."""
        for rank in self.ranks:
            rank.join(100)
        return [rank.exitcode for rank in self.ranks], [(f / "stderr").read_text() for f in self.folders]

    def stop_with(self, cause):
        statuses, printed = self.end()
        assert statuses == [1, 1] and all(cause in text for text in printed), printed
        return printed

    def resume_to_the_end(self):
        (self.folders[1] / "run").symlink_to(self.run)
        statuses, printed = self.start("resume", "run", "--env", "tasks.py:Walk").end()
        assert statuses == [0, 0] and [row["iteration"] for row in rows(self.run)] == [1, 2, 3], printed

    def cut_the_link_in_the_third_batch(self, *options):
        (self.folders[1] / "wait").touch()
        self.start(*PPO, "--env=tasks.py:Walk", *options)
        wait_until((self.folders[1] / "waiting").exists, "the second rank does not get there")
        self.hosts.run(1, "ip", "link", "set", "wire", "down")
        (self.folders[1] / "wait").unlink()


@pytest.fixture
def pair(hosts, tmp_path):
    yield (made := Pair(hosts, tmp_path))
    for rank in made.ranks:
        rank.kill()


def test_both_recipes_train_and_resume_exactly_under_torchrun(hosts, tmp_path, tiny):  # noqa: F811
    ppo, grpo = ["train", "ppo", *flags(), "--no-anneal-lr"], ["train", "grpo", *tiny]
    commands = [
        [*ppo, f"--out={tmp_path}/ppo_whole"],
        [*ppo, "--frames=128", f"--out={tmp_path}/ppo"],
        ["resume", f"{tmp_path}/ppo", "--frames=192"],
        [*grpo, f"--out={tmp_path}/grpo_whole"],
        [*grpo, "--steps=2", f"--out={tmp_path}/grpo"],
        ["resume", f"{tmp_path}/grpo", "--steps=3"],
    ]
    (script := tmp_path / "commands.py").write_text(in_one_process(commands))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={ADDRESSES[0]}"]
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen(hosts.on(n, *torchrun, f"--node-rank={n}", script), **options) for n in (0, 1)
    ]
    try:
        printed = [process.communicate(timeout=300) for process in started]
    finally:
        for process in started:
            process.terminate()
    assert [process.returncode for process in started] == [0, 0], printed
    assert [len(stdout.splitlines()) for stdout, _ in printed] == [len(commands), 0]
    for recipe in ("ppo", "grpo"):
        resumed, whole = (load_checkpoint(tmp_path / name) for name in (recipe, f"{recipe}_whole"))
        assert len(resumed["per_rank"]) == 2 and rows(tmp_path / recipe) == rows(tmp_path / f"{recipe}_whole")
        torch.testing.assert_close(resumed["shared"]["policy"], whole["shared"]["policy"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (["--hidden=9"], "--hidden differs between rank 0 and rank 1 ([8] and [9])"),
        (["--epochs=0"], "--epochs must be above 0"),
    ],
)
def test_options_that_differ_or_that_one_rank_refuses_stop_both(pair, second, cause):
    pair.start(*PPO, second=second).stop_with(cause)
    assert not pair.run.exists()


def test_another_version_of_the_users_file_is_refused(pair):
    (pair.folders[1] / "tasks.py").write_text(TASKS.replace("% 5", "% 6"))
    pair.start(*PPO, "--env=tasks.py:Walk").stop_with("the code of --env differs")


def test_copies_of_the_data_in_another_order_are_refused(pair, tiny):  # noqa: F811
    lines = [f"{n}+1=,{n + 1}\n" for n in range(25)]
    for folder, order in zip(pair.folders, (lines, lines[::-1]), strict=True):
        (folder / "data.csv").write_text("".join(["prompt,answer\n", *order]))
    pair.start("train", "grpo", *tiny, "--data=data.csv", "--out=run").stop_with(
        "data differs between rank 0"
    )
    assert not pair.run.exists()


def test_a_folder_that_only_one_rank_sees_stops_both_and_so_does_another_checkpoint(pair):
    assert pair.start(*PPO).end()[0] == [0, 0]
    pair.start("resume", "run", "--frames=256").stop_with("run holds no run")
    pair.start("resume", "run").stop_with("run holds no run")  # although the first has nothing left to do

    subprocess.run(["cp", "-r", pair.run, pair.folders[1]], check=True)
    state = load_checkpoint(pair.run)
    state["shared"]["policy"]["version"] += 1
    torch.save(state, pair.folders[1] / "run" / "checkpoint.pt")
    pair.start("resume", "run", "--frames=256").stop_with('the starting state ("policy") differs')


def test_a_host_name_that_leads_to_loopback_stops_both(pair):
    printed = pair.start(*PPO, hostname="127.0.1.1").stop_with("leads to 127.0.1.1")
    assert "GLOO_SOCKET_IFNAME" in printed[0]


def test_an_exception_on_one_rank_is_shown_on_both_and_the_last_iteration_is_saved(pair):
    (pair.folders[1] / "raise").touch()
    pair.start(*PPO, "--env=tasks.py:Walk").stop_with("no robot")
    assert load_checkpoint(pair.run)["iteration"] == 2
    (pair.folders[1] / "raise").unlink()
    pair.resume_to_the_end()


def test_a_cut_link_stops_both_and_the_run_resumes(pair):
    pair.cut_the_link_in_the_third_batch("--rank-timeout=6")
    printed = pair.stop_with("for 6 seconds (--rank-timeout)")
    assert "objectives resume run" in printed[0] and load_checkpoint(pair.run)["iteration"] == 2
    pair.hosts.run(1, "ip", "link", "set", "wire", "up")
    pair.resume_to_the_end()


def test_a_second_signal_ends_a_rank_that_waits_on_a_cut_link(pair):
    pair.cut_the_link_in_the_third_batch("--rank-timeout=1000")
    first = pair.ranks[0]
    for number in (signal.SIGTERM, signal.SIGINT):  # two of one kind could merge
        os.kill(first.pid, number)
    first.join(100)
    assert first.exitcode > 128 and load_checkpoint(pair.run)["iteration"] == 2


def ray_environment(tmp_path):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    # At Ray's own niceness of 15, an actor can take minutes to import torch beside the other tests.
    return ours | {"HOME": str(tmp_path), "RAY_worker_niceness": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def on_ray(*options):
    own = ["--env=tasks.py:Walk", "--network=tasks.py:Encoder", "--collector=ray", "--workers=1"]
    return [*PPO, *own, *options]


def test_a_local_ray_cluster_listens_on_loopback_only_and_has_the_users_files(hosts, tmp_path):
    pytest.importorskip("ray")
    folder, listening = with_tasks(tmp_path / "work"), set()
    hosts.run(0, "ip", "route", "add", "default", "via", ADDRESSES[1])  # a dead end, but Ray sees a network
    elsewhere = [option.replace("=tasks.py", "=work/tasks.py") for option in on_ray()]
    (tmp_path / "wait").touch()
    with subprocess.Popen(
        hosts.on(0, sys.executable, "-m", "objectives", *elsewhere),
        cwd=tmp_path,
        env=ray_environment(tmp_path),
    ) as command:
        try:
            wait_until(
                lambda: (tmp_path / "waiting").exists() or command.poll() is not None, "no worker runs"
            )
            listening = {line.split()[3] for line in hosts.run(0, "ss", "-Hltn").stdout.splitlines()}
        finally:
            (tmp_path / "wait").unlink()
    assert command.returncode == 0 and len(rows(folder.parent / "run")) == 3
    assert len(listening) > 2 and not [port for port in listening if "127.0.0.1" not in port], listening


def test_ppo_trains_and_resumes_with_ray_workers_on_a_host_that_lacks_the_users_files(hosts, tmp_path):
    pytest.importorskip("ray")
    folder, address = with_tasks(tmp_path / "work"), f"{ADDRESSES[0]}:6379"
    options = {"env": ray_environment(tmp_path)}
    ray = [sys.executable, "-m", "ray.scripts.scripts"]
    hosts.run(0, *ray, "get-auth-token", "--generate", **options)
    start = [*ray, "start", "--block", "--disable-usage-stats", "--object-store-memory=80000000"]
    head = [
        *start,
        "--head",
        "--num-cpus=0",
        "--include-dashboard=false",
        f"--node-ip-address={ADDRESSES[0]}",
    ]
    worker = [*start, "--num-cpus=1", f"--address={address}", f"--node-ip-address={ADDRESSES[1]}"]
    hidden = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {folder} && exec "$@"', "sh"]
    nodes = []
    try:
        for host, command in enumerate([head, [*hidden, *worker]]):
            log = tmp_path / f"node{host}"
            with log.open("w") as file:
                nodes.append(subprocess.Popen(hosts.on(host, *command), stdout=file, stderr=file, **options))
            wait_until(lambda log=log: "--block" in log.read_text() or nodes[-1].poll(), "Ray does not start")
            assert nodes[-1].poll() is None, log.read_text()
        script = in_one_process([on_ray(f"--ray-address={address}"), ["resume", "run", "--frames=256"]])
        hosts.run(0, sys.executable, "-c", script, cwd=folder, **options)
    finally:
        for node in reversed(nodes):
            node.terminate()
            node.wait(60)
    assert [row["frames"] for row in rows(folder / "run")] == [64, 128, 192, 256]
