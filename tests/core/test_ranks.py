"""Any split gives the whole, over real gloo ranks under DDP and FSDP2."""

import collections
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import objectives as o
from tests.actors import build, build_tokens
from tests.core.test_laws import STEP_LOSSES, TOKEN_LOSSES
from tests.core.test_splits import REDUCTIONS, assert_same, spoil, uneven, whole
from tests.ranks import on_ranks
from tests.tools import close, same

# Row edges for each world size. The last rank holds no rows, or only masked ones.
SHARES = {2: [(0, 2, 9), (0, 9, 9)], 3: [(0, 1, 7, 9), (0, 6, 9, 9)]}


def problems():
    for seed, reduction in enumerate(REDUCTIONS):
        torch.manual_seed(seed)
        for name in ("dual", "gspo"):
            setup = build_tokens()
            yield TOKEN_LOSSES[name](setup, o.KL(0.2), reduction=reduction), spoil(setup, 0.1), setup
    setup = build("composite")
    yield STEP_LOSSES["everything"](o.ppo, setup), spoil(setup, 0.1)[:9], setup


def mine(batch, edges):
    return batch[edges[dist.get_rank()] : edges[dist.get_rank() + 1]]


def under_ddp(loss, part, setup):
    wrapped, calls = DistributedDataParallel(loss), collections.Counter()

    def hook(group, bucket):
        calls["gradients"] += 1
        return allreduce_hook(group, bucket)

    wrapped.register_comm_hook(dist.group.WORLD, hook)
    parts = []
    loss.register_forward_pre_hook(lambda *_: parts.append(1))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        out = o.accumulate(wrapped, part, micro_batch_size=2)
    assert (calls["gradients"], all_reduce.call_count) == (1, 2)  # the other is the counts'
    needed = torch.tensor(max(1, -(-len(part) // 2)))
    dist.all_reduce(needed, dist.ReduceOp.MAX)
    assert len(parts) == needed
    return out, [weight.grad for weight in loss.parameters()]


def under_fsdp(loss, part, setup):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in list(loss.modules()):  # only modules that return tensors
        if type(module).__name__ == "TensorDictModule":
            fully_shard(module.module, mesh=mesh)
    out = o.accumulate(loss, part, micro_batch_size=2, process_group=dist.group.WORLD)
    return out, [weight.grad.full_tensor() for weight in loss.parameters()]


def check_losses(shares):
    for parallel in (under_ddp, under_fsdp):
        for edges in shares:
            for loss, batch, setup in problems():
                batch["collector", "mask"][7:] = False
                expected = whole(loss, batch)
                assert_same(parallel(loss, mine(batch, edges), setup), expected)


def check_count_and_merge():
    batch, loss, group = uneven(), o.grpo(None), dist.group.WORLD
    part = mine(batch, (0, 1, 2, 2))
    out = loss(part, totals=loss.count(part, group))
    (gradient,) = torch.autograd.grad(out["total"], batch["log_prob"])
    dist.all_reduce(gradient)
    close(gradient / dist.get_world_size(), [[1, 0, 0], [0.25, 0.25, 0.25]])
    close(loss.merge([out], group)["total"], 1.75)


def check_advantages(shares):
    torch.manual_seed(5)
    batch = spoil(build_tokens(), 0.2)
    makers = [
        lambda **group: o.Whiten(layout=o.Tokens(), **group),
        lambda **group: o.GroupAdvantage(baseline="length_weighted", scale="batch", **group),
        lambda **group: o.GDPO({("next", "reward"): 1.0, "priority_weight": 2.0}, **group),
        lambda **group: o.ReinforcePlusPlus(baseline="mean", kl=o.KL(0.1), **group),
        o.FlagUniformGroups,
    ]
    for make in makers:
        for edges in shares:
            key, part = make().out_keys[0], mine(batch, edges).clone()
            same(make(process_group=dist.group.WORLD)(part)[key], mine(make()(batch.clone()), edges)[key])
    batch["next", "reward"][0], batch["collector", "mask"][0] = torch.nan, True
    with pytest.raises(ValueError, match="row 0 of rank 0"):  # on every rank, or the others would hang
        o.GroupAdvantage(process_group=dist.group.WORLD)(mine(batch, shares[0]))


def check_kl():
    kl = o.KL(0.2, adapt=o.Band(0.01))
    kl.update(0.027 if dist.get_rank() == 0 else 0.0, process_group=dist.group.WORLD)
    close(kl.coef, 0.2)  # the mean is in the band, though no rank is
    kl.update(0.09 if dist.get_rank() == 0 else 0.0, process_group=dist.group.WORLD)
    close(kl.coef, 0.3)


def run(rank):
    shares = SHARES[dist.get_world_size()]
    check_losses(shares)
    check_count_and_merge()
    check_advantages(shares)
    check_kl()


@pytest.mark.parametrize("world", SHARES)
def test_uneven_ranks_give_the_result_of_one_batch(world, tmp_path):
    on_ranks(run, tmp_path, size=world)
