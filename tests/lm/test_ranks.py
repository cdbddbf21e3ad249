"""A Hugging Face model as the actor on real ranks, one of which runs out of rows."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from objectives import Rescore, Tokens, accumulate, grpo
from objectives.functional import token_scores
from objectives.lm import TokenScorer
from tests.lm.models import rows, tiny_model, uneven_rows
from tests.lm.zoo import zoo_model


def under_ddp(loss, part):
    accumulate(DistributedDataParallel(loss), part, micro_batch_size=3)
    return [weight.grad for weight in loss.parameters()]


def under_fsdp(loss, part):
    model, mesh = loss.actor_network.model, init_device_mesh("cpu", (2,))
    heads = [] if model.config.tie_word_embeddings else [model.lm_head]
    for module in (*model.model.layers, *heads, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    accumulate(loss, part, micro_batch_size=3, process_group=dist.group.WORLD)
    return [weight.grad.full_tensor() for weight in loss.parameters()]


def refuses_two_calls_under_fsdp():
    rope = {"rope_type": "dynamic", "factor": 2.0}
    scorer = TokenScorer(zoo_model("llama", max_position_embeddings=4, rope_parameters=rope))
    fully_shard(scorer.model, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="3 and 6 tokens need separate calls"):
        scorer(rows("34a...", "3456ab"))


def run(rank, store):
    if os.path.exists("/sys/class/net/lo"):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 2, rank)
    token_scores._CPU_LOGITS = 1  # so that a capped head runs again in backward, a piece at a time
    for parallel in (under_ddp, under_fsdp):
        for architecture in ("llama", "head with a bias", "soft-capped"):
            torch.manual_seed(0)
            scorer = TokenScorer(tiny_model(architecture))
            loss, batch = grpo(scorer), Rescore(scorer, layout=Tokens())(uneven_rows())
            batch["advantage"] = torch.randn(len(batch))
            expected = torch.autograd.grad(loss(batch)["total"], list(loss.parameters()))
            found = parallel(loss, batch[2:] if rank else batch[:2])
            assert_close(found, list(expected), atol=1e-4, rtol=1e-3)
    refuses_two_calls_under_fsdp()
    dist.destroy_process_group()


def test_ddp_and_fsdp_give_the_gradient_of_one_batch(tmp_path):
    torch.multiprocessing.spawn(run, (tmp_path / "store",), nprocs=2)
