import csv
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from objectives.cli import main
from tests.lm.models import tiny_model, tiny_tokenizer

REWARDS = "tests.recipes.grpo.rewards"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Options for a run of a second or so: a tiny model, a few prompts, and a reward that it can learn."""
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(tiny_model().config).save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    (folder / "data.csv").write_text(
        "prompt,answer\n" + "".join(f"{n * 7}+1=,{n * 7 + 1}\n" for n in range(25))
    )
    return [
        *(
            "--model",
            str(folder / "model"),
            "--data",
            str(folder / "data.csv"),
            "--reward",
            f"{REWARDS}:sevens",
        ),
        *("--steps", "3", "--max-new-tokens", "4", "--lr", "0.02", "--device", "cpu", "--no-progress"),
    ]


def count_loads(monkeypatch):
    """A list that gets each model that is loaded from now on."""
    loaded, load = [], hf.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        hf.AutoModelForCausalLM, "from_pretrained", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[-1]
    )
    return loaded


class Folder:
    """A run folder, to read."""

    def __init__(self, path):
        self.path = Path(path)

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def metrics(self):
        """The columns, without the time."""
        rows = list(csv.DictReader((self.path / "metrics.csv").read_text().splitlines()))
        return {name: [float(row[name] or "nan") for row in rows] for name in rows[0] if name != "seconds"}

    @property
    def weights(self):
        return hf.AutoModelForCausalLM.from_pretrained(self.path / "model").state_dict()


@pytest.fixture
def train(tiny, tmp_path, monkeypatch):
    """Runs the command on the tiny options, which later ones override, and checks its exit status."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*options, status=0):
        out = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        base = [*tiny[:4], *tiny[6:]] if "--reward" in options else tiny  # rewards would add up
        assert main(["train", "grpo", *base, "--out", str(out), *map(str, options)]) == status
        return Folder(out)

    return run
