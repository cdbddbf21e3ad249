"""Pickles and state_dicts that earlier releases really wrote give the numbers that they gave then."""

import copy
import lzma
import pickle
import pickletools
import pkgutil
import subprocess
import sys

import pytest
import torch
import transformers
from tensordict import TensorDict

import objectives
from objectives import migrations
from tests.data.stored import make
from tests.data.stored.releases import HERE, unpacked
from tests.tools import same

pytestmark = pytest.mark.filterwarnings("ignore")

MODULES = [(release, name) for release in make.RELEASES for name in make.modules(release)]
ON_TORCHRL_ACTORS = pickle.loads(lzma.decompress((HERE / "ccad08a_torchrl_actors.pkl.xz").read_bytes()))


@pytest.fixture
def stored(tmp_path_factory):
    """A module's pickle, and the record of its batch, its results and its state_dict."""

    def find(release, name):
        folder = unpacked(release, tmp_path_factory) / "modules"
        record = torch.load(folder / f"{name}.record.pt", weights_only=True)
        if name.startswith("lm_") and record["transformers"] != transformers.__version__:
            pytest.skip("Transformers does not open the pickles of its other versions")
        return folder / f"{name}.pt", record

    return find


def assert_gives(module, record, name):
    found = make.results(module, make.from_plain(record["batch"]))
    tolerance = 2e-2 if "bf16" in name else 2e-5
    expected = record["results"]
    torch.testing.assert_close(
        {key: found[key] for key in expected}, expected, rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize(("release", "name"), MODULES)
def test_a_pickle_gives_its_numbers_and_so_does_its_copy(stored, release, name):
    path, record = stored(release, name)
    module = torch.load(path, weights_only=False)
    assert_gives(copy.deepcopy(module), record, name)
    assert_gives(module, record, name)
    assert b"Dropped" not in pickle.dumps(module)


@pytest.mark.parametrize(("release", "name"), MODULES)
def test_a_state_dict_loads_into_a_new_module_and_gives_its_numbers(stored, release, name):
    _, record = stored(release, name)
    module, _ = make.modules(release)[name]()
    module.load_state_dict(record["state_dict"])
    if name == "value_norm":  # its batch shows a GAE without that norm, which a new loss refuses
        record["batch"] = make.as_plain(make.from_plain(record["batch"]).exclude(("next", "state_value")))
    assert_gives(module, record, name)


def test_a_plain_torch_load_needs_no_import_before_it_and_the_core_imports_no_extra(stored):
    program = """
import sys, torch
loss = torch.load(sys.argv[1], weights_only=False)
extras = [name for name in ("objectives.lm", "objectives.recipes.ppo") if name in sys.modules]
print(loss.terms["objective"].coef, extras)
print(torch.load(sys.argv[2], weights_only=False).actor_network.value_head)
"""
    paths = [stored("ccad08a", name)[0] for name in ("grpo", "lm_grpo")]
    done = subprocess.run(
        [sys.executable, "-c", program, *paths], capture_output=True, text=True, check=False
    )
    assert done.stdout.splitlines() == ["1.0 []", "None"], done.stderr


@pytest.mark.parametrize("name", ON_TORCHRL_ACTORS)
def test_a_pickle_with_torchrls_actors_gives_its_numbers_and_loses_its_caches(name):
    record = ON_TORCHRL_ACTORS[name]
    module, batch = pickle.loads(record["pickle"]), TensorDict(record["batch"], record["size"])
    torch.manual_seed(1)
    out = module(batch)
    same({key: out[key].detach() for key in record["out"]}, record["out"], 1e-7)
    assert list(module.state_dict()) == record["state_dict"]
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(module)) if isinstance(word, str)]
    assert not [word for word in words if word.startswith(("objectives.scoring", "objectives.migrations"))]


def test_an_old_loss_follows_changes_like_a_new_one():
    record = ON_TORCHRL_ACTORS["composite"]
    loss, batch = pickle.loads(record["pickle"]), TensorDict(record["batch"], record["size"])
    loss.terms["entropy"] = objectives.EntropyTerm(0.5)
    same(loss(batch)["loss_entropy"].detach(), 50 * record["out"]["loss_entropy"])


def test_every_path_in_the_tables_leads_somewhere_today():
    for path in [*migrations.MOVED.values(), *migrations.ADDED, *migrations.UPGRADES]:
        assert pkgutil.resolve_name(path.removesuffix(".*")), path
