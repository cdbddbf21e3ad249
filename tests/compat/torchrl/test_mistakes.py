"""Errors and audits name the cause, and give a way out that these losses accept."""

import re

import pytest
import torch

import objectives as o
from objectives import compat as ours
from objectives.testing import check_laws
from tests.actors import build, linear
from tests.tools import same

pytestmark = pytest.mark.filterwarnings("ignore")
NOT_THEIRS = re.compile(r"layout|Steps\(|Agents\(|Tokens\(|estimator|k3|Correction|head_masks")

MISTAKES = {
    "action": lambda batch: batch.exclude("action"),
    "action_log_prob": lambda batch: batch.exclude("action_log_prob"),
    "value_target": lambda batch: batch.exclude("value_target"),
    "state_value": lambda batch: batch.exclude("state_value"),
    "loc": lambda batch: batch.exclude("loc"),
    "scale": lambda batch: batch.exclude("scale"),
    "observation": lambda batch: batch.exclude("observation"),
    '"action" has shape': lambda batch: batch.set("action", batch["action"][:, :1]),
    '"action_log_prob" has shape': lambda batch: batch.set("action_log_prob", torch.zeros(11, 3)),
    '"value_target" has shape': lambda batch: batch.set("value_target", torch.zeros(11, 3)),
}


@pytest.mark.parametrize("named", MISTAKES)
def test_a_wrong_batch_is_refused_by_name(named):
    setup = build("independent_normal", drift=0)
    loss, batch = ours.KLPENPPOLoss(setup.actor, setup.critic, clip_value=0.1), MISTAKES[named](setup.batch)
    with pytest.raises((KeyError, ValueError), match=named) as error:
        loss(batch)
    assert not NOT_THEIRS.search(str(error.value))
    assert o.audit(loss, batch).findings


@pytest.mark.parametrize("name", ["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss", "MAPPOLoss", "IPPOLoss"])
def test_a_sound_batch_passes_the_audit(name):
    setup = build("agents", drift=0)
    assert o.audit(getattr(ours, name)(setup.actor, setup.critic), setup.batch).ok


def test_a_stored_value_is_never_taken_for_the_critics():
    setup = build("categorical")
    with pytest.raises(KeyError, match=r"set_keys\(value="):
        ours.PPOLoss(setup.actor, linear("observation", "worth", 1).double())(setup.batch)


def test_without_a_critic_a_missing_advantage_is_named():
    setup = build("categorical")
    for kind in (KeyError, RuntimeError):
        with pytest.raises(kind, match='"advantage" is not in the batch'):
            ours.ClipPPOLoss(setup.actor, None)(setup.batch.exclude("advantage"))


def test_a_last_dimension_of_one_makes_no_outer_product():
    setup = build("categorical")
    loss, other = ours.ClipPPOLoss(setup.actor, setup.critic, clip_value=0.1), setup.batch.clone()
    other.update(other.select("advantage", "value_target", "state_value").apply(lambda x: x[:, 0]))
    other.update(other.select("action", "action_log_prob").apply(lambda x: x[:, None]))
    same(loss(other), loss(setup.batch))


def test_an_advantage_with_more_dimensions_than_the_ratio_is_refused():
    setup = build("categorical")
    batch = setup.batch.set("advantage", torch.zeros(11, 11, 1))
    with pytest.raises(ValueError, match='"advantage" has shape'):
        ours.PPOLoss(setup.actor, None)(batch)


@pytest.mark.parametrize("name", ["ClipPPOLoss", "A2CLoss"])
def test_the_laws_on_masks_extremes_and_missing_entries_hold(name):
    setup = build("composite")
    # A2C, like TorchRL's, reads a wider advantage as several objectives.
    laws = [2, 3, 6, 7] if name == "A2CLoss" else [2, 3, 6, 7, 12]
    report = check_laws(getattr(ours, name)(setup.actor, setup.critic), setup.batch, laws=laws)
    assert report.ok, report
