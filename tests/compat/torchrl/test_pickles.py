"""Pickled losses."""

import pickle

import pytest

from objectives import compat as ours
from tests.compat.torchrl.sides import result, with_next
from tests.tools import same

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_new_pickle_gives_the_same_and_follows_its_own_networks():
    setup = with_next("categorical")
    loss, batch = ours.ClipPPOLoss(setup.actor, setup.critic), setup.batch.exclude("advantage")
    expected, stored = result(loss, batch), pickle.dumps(loss)
    twin = pickle.loads(stored)
    same(result(twin, batch), expected)
    twin.actor_network.module[0] = setup.actor.module[0]
    assert set(setup.actor.parameters()) < set(twin.parameters())
