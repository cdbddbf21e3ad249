import contextlib
import shutil

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from objectives.recipes.ppo import loop, train
from objectives.recipes.run import load_checkpoint
from tests.envs.host_reads import NoHostReads
from tests.recipes.ppo.helpers import rows, tiny

# Between iterations the flags, the learning rate and the KL's coefficient all change.
CHANGING = {"kl_target": 1e-5, "entropy_coef": 0.01, "value_clip": 0.2, "lr": 0.01}
CHANGING["recompute_advantages"] = False  # GAE waits for the device between two epochs


def assert_same_run(folder, other, **tolerance):
    torch.testing.assert_close(rows(folder), rows(other), **tolerance)
    torch.testing.assert_close(*(load_checkpoint(f)["shared"]["loss"] for f in (folder, other)), **tolerance)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.filterwarnings("error:trace")
@pytest.mark.parametrize(
    "options",
    [
        CHANGING | {"minibatch_size": 48},
        {"tanh": True, "bf16": True, "entropy_coef": 0.01},
        {"env": "CartPole-v1", "memory": "lstm", "slice_length": 2, "stop_kl": 1.0, "minibatch_size": 16},
    ],
    ids=["a short last minibatch", "tanh and bf16", "memory, epoch by epoch"],
)
def test_the_traced_update_equals_the_plain_one(tmp_path, options):
    for trace in (False, True):
        summary = train(tiny(tmp_path / str(trace), trace=trace, epochs=3, **options))
    assert summary["compile_seconds"] > 0
    assert_same_run(tmp_path / "True", tmp_path / "False", rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.filterwarnings("error:trace")
def test_the_compiled_update_equals_the_plain_one_and_compiles_once(tmp_path, monkeypatch, trace):
    counter, compile_ = CompileCounterWithBackend("aot_eager"), torch.compile  # all but the slow C++ stage
    monkeypatch.setattr(
        torch, "compile", lambda f, options=None, **more: compile_(f, **more, backend=counter)
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        summary = train(tiny(tmp_path / "compiled", compile=True, trace=trace, **CHANGING))
    train(tiny(tmp_path / "plain", **CHANGING))
    assert counter.op_count > 50 and 0 < summary["compile_seconds"] < summary["seconds"]
    assert len({row["kl_coef"] for row in rows(tmp_path / "compiled")}) == 3
    assert_same_run(tmp_path / "compiled", tmp_path / "plain", rtol=1e-3, atol=1e-5)


def test_without_a_compiler_the_run_says_so_and_goes_on(tmp_path, capsys):
    missing = {"cpp.cxx": (None, "no-such-compiler"), "force_disable_caches": True}
    assert shutil.which("no-such-compiler") is None
    with torch._inductor.config.patch(missing):
        train(tiny(tmp_path, compile=True))
    assert "--compile does not work here" in capsys.readouterr().err and len(rows(tmp_path)) == 3


def forbid_waits_inside_epochs(monkeypatch, forbid):
    """From the second update on, take the optimiser steps under `forbid()`."""
    calls = []

    def watching(make):
        def watched(step, **options):
            take_steps, first = make(step, **options), len(calls)

            def call(minibatches, **more):
                calls.append(None)
                with forbid() if len(calls) > first + 1 else contextlib.nullcontext():
                    return take_steps(minibatches, **more)

            call.seconds = 0
            return call

        return watched

    for name in ("trace", "Untraced"):
        monkeypatch.setattr(loop, name, watching(getattr(loop, name)))
    return calls


@pytest.mark.parametrize("trace", [False, True])
def test_an_epoch_reads_no_tensor(tmp_path, monkeypatch, trace):
    calls = forbid_waits_inside_epochs(monkeypatch, NoHostReads)
    train(tiny(tmp_path, trace=trace, **CHANGING))
    assert len(calls) == 3
