"""Pickled losses."""

import lzma
import pickle
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from objectives import compat as ours
from tests.compat.sides import result, with_next
from tests.tools import same

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", ["compat_clip", "compat_kl"])
def test_a_loss_of_format_1_gives_what_it_gave_and_drops_its_cache(name):
    with lzma.open(Path(__file__).parents[1] / "data" / "format_1" / "modules.pkl.xz") as file:
        saved = pickle.load(file)[name]
    loss = pickle.loads(saved["pickle"])
    assert not any(key.startswith("_cache") for key in vars(loss))
    torch.manual_seed(1)
    out = loss(TensorDict(saved["batch"], saved["size"]))
    same(out.detach().to_dict(), saved["out"], 1e-6)


def test_a_new_pickle_holds_no_cache_and_follows_its_own_networks():
    setup = with_next("categorical")
    loss, batch = ours.ClipPPOLoss(setup.actor, setup.critic), setup.batch.exclude("advantage")
    expected, stored = result(loss, batch), pickle.dumps(loss)
    assert b"_cached_critic" not in stored
    assert b"_seen" not in stored
    twin = pickle.loads(stored)
    same(result(twin, batch), expected)
    twin.actor_network.module[0] = setup.actor.module[0]
    assert set(setup.actor.parameters()) < set(twin.parameters())
