"""What the release could import, and what it pickled."""

import lzma
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import objectives
from tests.tools import same

FORMAT_1 = Path(__file__).parent / "data" / "format_1"
STORED = pickle.loads(lzma.decompress((FORMAT_1 / "modules.pkl.xz").read_bytes()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", STORED)
def test_a_module_pickled_in_format_1_gives_the_same_and_loses_its_caches(name):
    stored = STORED[name]
    module, batch = pickle.loads(stored["pickle"]), TensorDict(stored["batch"], stored["size"])
    torch.manual_seed(1)
    out = module(batch)
    same({key: out[key].detach() for key in stored["out"]}, stored["out"], 1e-7)
    assert list(module.state_dict()) == stored["state_dict"]
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(module)) if isinstance(word, str)]
    assert [word for word in words if word.startswith(("objectives.scoring", "objectives.migrations"))] == []


def test_a_loss_of_format_1_follows_changes_like_a_new_one():
    stored = STORED["composite"]
    loss, batch = pickle.loads(stored["pickle"]), TensorDict(stored["batch"], stored["size"])
    loss.terms["entropy"] = objectives.EntropyTerm(0.5)
    same(loss(batch)["loss_entropy"].detach(), 50 * stored["out"]["loss_entropy"])
