"""PPO forward and backward with all metrics, against TorchRL's ClipPPOLoss, eager and compiled."""

import sys
from collections.abc import Callable

import harness
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, TensorDictModule
from torch import Tensor, nn
from torch.distributions import Categorical
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss

from objectives import ppo

FEATURES, CHOICES, CONTROLS = 16, 5, 4
EAGER_BAR = 1.8


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Policy(nn.Module):
    def __init__(self, choices: int) -> None:
        super().__init__()
        self.sizes = [CHOICES] * choices + [CONTROLS] * 2
        self.body = mlp(sum(self.sizes))

    def forward(self, observation: Tensor) -> tuple[Tensor, ...]:
        *others, log_scale = self.body(observation).split(self.sizes, -1)
        return (*others, log_scale.exp())


def setup(rows: int, choices: int, device: torch.device) -> tuple[nn.Module, nn.Module, TensorDictBase]:
    """An actor with categorical heads and a normal one, a critic, and a batch from slightly older weights."""
    names = [f"choice{index}" for index in range(choices)]
    keys = [
        *(("params", name, "logits") for name in names),
        ("params", "move", "loc"),
        ("params", "move", "scale"),
    ]
    actor = ProbabilisticActor(
        TensorDictModule(Policy(choices), ["observation"], keys),
        in_keys=["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={
            "distribution_map": {**dict.fromkeys(names, Categorical), "move": IndependentNormal}
        },
        return_log_prob=True,
    ).to(device)
    sizes = {"observation": FEATURES, "advantage": 1, "value_target": 1}
    batch = TensorDict({key: torch.randn(rows, size) for key, size in sizes.items()}, [rows]).to(device)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        actor(batch)
        for weight in actor.parameters():
            weight += 0.02 * torch.randn_like(weight)
    return actor, ValueOperator(mlp(1), ["observation"]).to(device), batch


def step(total: Callable[[], Tensor], weights: list[nn.Parameter]) -> Callable[[], list[Tensor]]:
    def run() -> list[Tensor]:
        loss = total()
        return [loss.detach(), *torch.autograd.grad(loss, weights)]

    return run


def main() -> bool:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=201)
    args = harness.options(parser)
    actor, critic, batch = setup(args.rows, 2, args.device)
    weights = [*actor.parameters(), *critic.parameters()]
    losses = {
        "ours": ppo(actor, critic, entropy_coef=0.01),
        # functional=False is TorchRL's faster mode.
        "TorchRL": ClipPPOLoss(actor, critic, critic_coeff=0.5, loss_critic_type="l2", functional=False),
    }

    def ours() -> tuple[Tensor, TensorDictBase]:
        out = losses["ours"](batch)
        return out["total"], out

    def theirs() -> tuple[Tensor, TensorDictBase]:
        out = losses["TorchRL"](batch)
        return out["loss_objective"] + out["loss_critic"] + out["loss_entropy"], out

    def networks() -> tuple[Tensor, None]:
        """What any loss has to run, so the limit of the ratio."""
        outputs = (network(batch["observation"]) for network in (actor[0].module.body, critic.module))
        return sum(output.sum() for output in outputs), None

    met = True
    for mode, bar in (("eager", EAGER_BAR), ("compiled", None)):
        sides, first, seconds = {}, {}, {}
        for name, call in (("ours", ours), ("TorchRL", theirs), ("networks", networks)):
            call = call if mode == "eager" else torch.compile(call, fullgraph=True)
            sides[name] = step(lambda call=call: call()[0], weights)
            start = harness.now()
            first[name] = sides[name]()
            seconds[name] = harness.now() - start
        torch.testing.assert_close(first["ours"], first["TorchRL"], rtol=1e-4, atol=1e-5)
        times = harness.in_turns(sides, args.device, rounds=args.rounds)
        note = harness.milliseconds(times)
        if mode == "compiled":
            note += "; compiling: " + ", ".join(f"{name} {value:.0f} s" for name, value in seconds.items())
        found, limit = (harness.ratio(times["TorchRL"], times[name]) for name in ("ours", "networks"))
        met &= harness.report(f"PPO forward and backward, {mode}", "TorchRL ClipPPOLoss", found, bar, note)
        share = f"ours reaches {found.median / limit.median:.0%} of this limit"
        harness.report(f"The networks alone, {mode}", "TorchRL ClipPPOLoss", limit, note=share)
    return met


if __name__ == "__main__":
    sys.exit(not main())
