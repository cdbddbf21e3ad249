"""Running TorchRL's loss and ours on the same networks and batch."""

import torch
from tensordict import TensorDict
from torchrl import objectives as theirs

from objectives import compat as ours
from tests.actors import build
from tests.tools import same

SINGLE = ["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss"]
MULTI = ["MAPPOLoss", "IPPOLoss"]
UNDER_AGENTS = {"value": ("agents", "state_value")} | {
    key: ("agents", key) for key in ("advantage", "value_target")
}


def total(out):
    return sum(value.sum() for key, value in out.items() if key.startswith("loss"))


def result(loss, batch, seed=1):
    """The outputs, the gradients and the next random number. TorchRL's metrics are averaged."""
    torch.manual_seed(seed)
    out = loss(batch)
    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(total(out), weights, materialize_grads=True)
    shown = {key: x if "loss" in key[:4] else x.mean() for key, x in out.items(True, True)}
    return shown, gradients, torch.rand(())


def agree(make, batch, but=(), tolerance=1e-6):
    """`make(library)` gives the same in two calls on both sides, and is left in the same state."""
    sides = []
    for library in (ours, theirs):
        loss = make(library)
        calls = [result(loss, batch, seed) for seed in (1, 2)]
        for out, *_ in calls:
            for key in but:
                out.pop(key, None)
        state = {key: x for key, x in loss.state_dict().items() if isinstance(x, torch.Tensor)}
        sides.append((calls, state))
    same(*sides, tolerance)


def with_next(kind, **options):
    """A set-up whose batch has what a value estimator reads."""
    setup = build(kind, **options)
    batch = setup.batch
    keys = [key for name in ("observation", "state_value") for key in (name, ("agents", name))]
    after = batch.select(*keys, strict=False).apply(torch.randn_like)
    done = torch.rand(*batch.shape, 1) < 0.2
    ends = TensorDict(reward=torch.randn(done.shape).double(), done=done, terminated=done.clone())
    batch["next"] = after.update(ends)
    return setup
