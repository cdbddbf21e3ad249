"""Two machines: network namespaces joined by a veth pair, with no route to anywhere else."""

import contextlib
import ctypes
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ADDRESSES = ("10.77.0.1", "10.77.0.2")


class Hosts:
    """Each host's name is its address, which needs no line in /etc/hosts."""

    def __init__(self, holders):
        self._pids = [holder.pid for holder in holders]
        self.run(
            0, "ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", self._pids[1]
        )
        for host, address in enumerate(ADDRESSES):
            setup = f"ip addr add {address}/24 dev wire && ip link set wire up && ip link set lo up"
            self.run(host, "sh", "-c", f"{setup} && hostname {address}")

    def on(self, host, *command):
        return ["nsenter", "--net", "--uts", f"--target={self._pids[host]}", *map(str, command)]

    def run(self, host, *command, **options):
        done = subprocess.run(self.on(host, *command), capture_output=True, text=True, timeout=300, **options)
        assert done.returncode == 0, done.stderr
        return done

    def start_rank(self, host, folder, arguments, hostname=None):
        """The command as rank `host` of two, in `folder`. It is forked, since importing takes seconds."""
        multiprocessing.set_forkserver_preload(["objectives.recipes.ppo", "objectives.lm"])
        inherited = {"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}
        work = (self._pids[host], host, folder, [*map(str, arguments)], hostname, inherited)
        process = multiprocessing.get_context("forkserver").Process(target=_rank, args=work)
        process.start()
        return process


@contextlib.contextmanager
def two_hosts():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "hostname"))):
        pytest.skip("needs util-linux and iproute2")
    with contextlib.ExitStack() as stack:
        command = ["unshare", "--net", "--uts", "sh", "-c", "echo ready && exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in ADDRESSES]
        if not all(holder.stdout.readline() for holder in holders):
            pytest.skip("needs permission to make network namespaces")
        try:
            hosts = Hosts(holders)
        except AssertionError as error:
            pytest.skip(f"needs a veth pair: {error}")
        yield hosts


def _rank(pid, rank, folder, arguments, hostname, inherited):
    from objectives.cli import main
    from objectives.recipes.run.report import Report

    for kind in ("net", "uts"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    socket.sethostname(hostname or ADDRESSES[rank])
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ.update(
        inherited, RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR=ADDRESSES[0], MASTER_PORT="29500"
    )
    os.chdir(folder)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    Report.draw_curve = lambda _: None  # it takes longer than a tiny run
    sys.exit(main(arguments))
