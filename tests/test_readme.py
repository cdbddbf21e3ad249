"""The three faults in the README's table, measured with TorchRL's loss and with the changed import."""

import re
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import nn
from torch.distributions import Categorical, Normal
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss as TheirLoss
from torchrl.objectives.value import GAE

from objectives.compat import ClipPPOLoss as OurLoss

pytestmark = pytest.mark.filterwarnings("ignore")


def clipped_before_any_update(loss_class):
    """The actor chooses one of four moves, and then a force that depends on the move."""

    class Force(nn.Embedding):
        def forward(self, move):
            return super().forward(move).squeeze(-1), torch.ones(move.shape)

    def head(parameters, action, distribution):
        return ProbabilisticTensorDictModule(
            parameters, [action], distribution_class=distribution, return_log_prob=True
        )

    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(nn.Linear(4, 4), ["observation"], ["logits"]),
        head(["logits"], "move", Categorical),
        TensorDictModule(Force(4, 1), ["move"], ["loc", "scale"]),
        head(["loc", "scale"], "force", Normal),
        return_composite=True,
    )
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = actor(TensorDict(observation=torch.randn(4096, 4), batch_size=[4096]))
    batch["advantage"] = torch.ones(4096, 1)
    return loss_class(actor, None, entropy_bonus=False)(batch)["clip_fraction"]


def mean_normalised_advantage(loss_class):
    """At a ratio of 1 the policy's loss is minus the mean advantage of the real steps."""
    env = GymEnv("CartPole-v1")
    env.set_seed(0)
    logits = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True)
    critic = ValueOperator(nn.Linear(4, 1))
    collector = Collector(env, actor, frames_per_batch=512, total_frames=512, split_trajs=True)
    (batch,) = collector
    GAE(gamma=0.99, lmbda=0.95, value_network=critic)(batch)
    return -loss_class(actor, critic, normalize_advantage=True)(batch)["loss_objective"]


def weights_with_a_nan_gradient(loss_class):
    """One of 64 steps is masked, and its stored log-prob is NaN."""
    logits = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=Categorical, return_log_prob=True)
    with torch.no_grad():
        batch = actor(TensorDict(observation=torch.randn(64, 4), batch_size=[64]))
    batch.update({"advantage": torch.randn(64, 1), ("collector", "mask"): torch.arange(64) > 0})
    batch["action_log_prob"][0] = torch.nan
    loss_class(actor, None)(batch)["loss_objective"].backward()
    return torch.cat([weight.grad.flatten() for weight in actor.parameters()]).isnan().float().mean()


def stated(words):
    """TorchRL's number and ours, from the row of the table that has these words."""
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    cells = re.search(rf"^\|.*{words}.*\| (\S+) \| (\S+) \|$", readme, re.MULTILINE).groups()
    return [float(cell[:-1]) / 100 if cell.endswith("%") else float(cell) for cell in cells]


@pytest.mark.parametrize(
    ("words", "measure"),
    [
        ("autoregressive", clipped_before_any_update),
        ("padded", mean_normalised_advantage),
        ("NaN", weights_with_a_nan_gradient),
    ],
)
def test_a_fault_has_the_stated_size_in_torchrl_and_is_gone_here(words, measure):
    measured = []
    for loss_class in (TheirLoss, OurLoss):
        torch.manual_seed(0)
        measured.append(measure(loss_class).item())
    assert measured == pytest.approx(stated(words), rel=0.02, abs=1e-6)
