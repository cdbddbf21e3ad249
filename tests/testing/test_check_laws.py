"""The law suite must find each kind of fault, or its silence would mean nothing."""

import runpy
from pathlib import Path

import pytest
import torch
from torchrl.objectives import ClipPPOLoss

import objectives as o
from objectives.testing import check_laws, law_table
from tests.actors import build, build_tokens
from tests.versions import drop_ins


class Faulty(o.Objective):
    def __init__(self, setup, fault):
        super().__init__(
            setup.actor, terms=[o.PolicyTerm(o.Clip())], filters=[o.Drop("mask_sample", required=False)]
        )
        self.fault = fault
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch, totals=None):
        out = super().forward(batch, totals)
        return out.set("total", out["total"] + self.fault(self, batch, out))


def stored(batch, key):
    return batch.get(key, torch.zeros(1)).double()


FAULTS = [
    (1, lambda loss, batch, out: batch["tool_log_prob"].clamp_max(-1).mean(), "one head's old log-prob"),
    (2, lambda loss, batch, out: 0 * batch["advantage"].sum(), "storing nan"),
    (2, lambda loss, batch, out: batch["advantage"].nan_to_num(0, 0, 0).sum(), "storing 7.5"),
    (3, lambda loss, batch, out: 1 / len(batch), "padding dimension 0"),
    (4, lambda loss, batch, out: out["total"] / len(batch), "instead of deleting"),
    (5, lambda loss, batch, out: out["total"] ** 2, "splitting into"),
    (6, lambda loss, batch, out: 0 / out["num_valid"], 'makes "total" nan'),
    (7, lambda loss, batch, out: batch["tool_log_prob"].exp().mean(), 'moving "tool_log_prob" by 10000'),
    (7, lambda loss, batch, out: (batch["advantage"] * 1.001).mean(), "bfloat16"),
    (9, lambda loss, batch, out: stored(batch, "state_value").sum(), "keeping only in_keys"),
    (11, lambda loss, batch, out: out["kl_approx"].item(), "reads a tensor on the host"),
    (11, lambda loss, batch, out: batch["advantage"][batch["tool"] > 0].sum(), "reads a tensor on the host"),
    (
        11,
        lambda loss, batch, out: 0 * batch.set("seen", batch["tool"])["seen"].sum(),
        'changes "seen" in its input',
    ),
    (11, lambda loss, batch, out: 0 * loss.calls.add_(1), 'changes "calls" in the loss'),
    (11, lambda loss, batch, out: torch._dynamo.graph_break() or 0, "fullgraph"),
    (12, lambda loss, batch, out: stored(batch, "value_target").mean(), 'without "value_target": no error'),
]


@pytest.mark.parametrize(("law", "fault", "message"), FAULTS)
def test_a_planted_fault_is_found_with_its_input(law, fault, message):
    setup = build("composite")
    report = check_laws(Faulty(setup, fault), setup.batch, laws=[law])
    assert not report
    assert message in report.broken[0].message


def test_two_kl_objects_and_a_noisy_baseline_are_found():
    class Noisy(o.ReinforcePlusPlus):
        def forward(self, batch):
            return batch.set("advantage", torch.full(batch.shape, 1e-7))

    setup = build_tokens()
    report = check_laws(o.grpo(setup.actor, kl=o.KL(0.1)), setup.batch, advantage=noisy(Noisy), laws=[8, 10])
    assert [result.law for result in report.broken] == [8, 10]


def noisy(kind):
    advantage = kind(kl=o.KL(0.1))
    advantage.baseline = "mean"
    return advantage


def test_a_sound_surrogate_passes_and_an_unsound_term_is_told_where():
    report = check_laws(lambda step: o.Surrogate(step.advantage * step.ratio - (step.ratio - 1) ** 2))
    assert report.ok, report

    class Spread:
        name = "spread"

        def __call__(self, step):
            return o.TermOutput((step.log_prob - step.log_prob.mean()) ** 2)

    assert "on steps with two heads: padding dimension 0" in repr(check_laws(Spread(), laws=[3]))


def test_a_torchrl_loss_can_be_checked_and_nothing_is_disturbed():
    setup = build("composite")
    peer, random_state = ClipPPOLoss(setup.actor, setup.critic).double(), torch.get_rng_state()
    report = check_laws(peer, setup.batch, laws=[1, 2, 4])
    assert [result.status for result in report.results] == ["holds", "broken", "n/a"]
    assert "| 2. Masked is absent | **broken** |" in law_table({"ClipPPOLoss": report})
    assert peer.training
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(weight.grad is None for weight in peer.parameters())


def test_the_manual_shows_the_table_that_the_tool_prints(monkeypatch, capsys):
    root = Path(__file__).parents[2]
    drop_ins()  # the table is of that TorchRL
    monkeypatch.syspath_prepend(root / "benchmarks")
    runpy.run_path(str(root / "benchmarks" / "law_table.py"), run_name="__main__")
    table = "".join(line for line in capsys.readouterr().out.splitlines(True) if line.startswith("|"))
    assert table.count("\n") == 17
    assert table in (root / "docs" / "laws.md").read_text(encoding="utf-8")
