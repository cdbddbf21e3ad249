"""A Hugging Face model as the actor on real ranks, one of which runs out of rows."""

import copy

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributions import Categorical
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torchrl.modules import ProbabilisticActor

from objectives import Rescore, Tokens, accumulate, grpo, ppo
from objectives.functional import token_scores
from objectives.lm import TokenSampler, TokenScorer, _calls
from tests.lm.models import prompts, rows, tiny_model, uneven_rows
from tests.lm.zoo import zoo_model
from tests.ranks import on_ranks


def under_ddp(loss, part):
    accumulate(DistributedDataParallel(loss), part, micro_batch_size=3)
    return [weight.grad for weight in loss.parameters()]


def with_the_model_under_ddp(loss, part):
    inner = grpo(TokenScorer(DistributedDataParallel(loss.actor_network.model)))
    accumulate(inner, part, micro_batch_size=3, process_group=dist.group.WORLD)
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
    with pytest.raises(ValueError, match=r"3 and 6 tokens need separate calls|Before Transformers 5\.13"):
        scorer(rows("34a...", "3456ab"))


def gradients_of_one_batch(rank):
    _calls._CPU_CALL = 0  # so that each length would like a call of its own
    token_scores._CPU_LOGITS = 1  # so that a capped head runs again in backward, a piece at a time
    for parallel in (under_ddp, with_the_model_under_ddp, under_fsdp):
        for architecture in ("llama", "head with a bias", "soft-capped"):
            torch.manual_seed(0)
            scorer = TokenScorer(tiny_model(architecture))
            loss, batch = grpo(scorer), Rescore(scorer, layout=Tokens())(uneven_rows())
            batch["advantage"] = torch.randn(len(batch))
            expected = torch.autograd.grad(loss(batch)["total"], list(loss.parameters()))
            found = parallel(loss, batch[2:] if rank else batch[:2])
            assert_close(found, list(expected), atol=1e-4, rtol=1e-3)
    refuses_two_calls_under_fsdp()


def unused_parameters(rank):
    """As a vision tower has on rows without an image."""
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        torch.manual_seed(0)
        scorer = TokenScorer(tiny_model())
        loss, batch = grpo(scorer), Rescore(scorer)(uneven_rows())
        batch["advantage"] = torch.randn(len(batch))
        used = list(loss.parameters())
        expected = torch.autograd.grad(loss(batch)["total"], used)
        tower = scorer.model.tower = torch.nn.Linear(3, 3)
        replica = DistributedDataParallel(loss, **options)
        for size in (3, None, 3):
            loss.zero_grad()
            accumulate(replica, batch[2:] if rank else batch[:2], micro_batch_size=size)
            assert_close([weight.grad for weight in used], list(expected), atol=1e-4, rtol=1e-3)
            assert tower.weight.grad is None if options else not tower.weight.grad.any()


def samples_of_unequal_length(rank):
    torch.manual_seed(0)
    whole = tiny_model()
    sharded = copy.deepcopy(whole)
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    mine = prompts("345", ".78") if rank else prompts("9")
    for batch, length in ((mine, 2 + 5 * rank), (mine, 9 - 5 * rank), (mine[:rank], 3)):
        found, expected = (
            TokenSampler(TokenScorer(model), max_new_tokens=length, greedy=True)(batch.clone())
            for model in (sharded, whole)
        )
        assert_close(found.to_dict(), expected.to_dict())
        assert found["token_mask"].any(1).all()


def keeps_the_root_sharded(rank):
    """By default FSDP2 frees the root's weights only in backward, and shows copies until then."""
    torch.manual_seed(0)
    model = tiny_model()
    whole, batch = TokenScorer(copy.deepcopy(model)), Rescore(TokenScorer(model))(uneven_rows())
    batch["advantage"] = torch.randn(len(batch))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    shards = list(map(id, model.parameters()))
    scorer = TokenScorer(model)
    assert list(map(id, model.parameters())) == shards
    for use, given in (
        (TokenSampler(scorer, max_new_tokens=2 + rank), prompts("34")),
        (Rescore(scorer), batch),
    ):
        use(given.clone())
        assert list(map(id, model.parameters())) == shards
    total = grpo(scorer)(batch)["total"]
    Rescore(scorer)(batch.clone())  # as a reference may run, before backward
    total.backward()
    expected = torch.autograd.grad(grpo(whole)(batch)["total"], list(whole.parameters()))
    found = [weight.grad.full_tensor() for weight in model.parameters()]
    assert_close(found, list(expected), atol=1e-4, rtol=1e-3)


class Boxing(torch.nn.Linear):
    def forward(self, x):
        return TensorDict(logits=super().forward(x), batch_size=x.shape[:-1])


def refuses_what_fsdp_cannot_train(rank):
    mesh = init_device_mesh("cpu", (2,))
    tokens = Rescore(TokenScorer(tiny_model()))(uneven_rows()).set("advantage", torch.randn(9))
    loss = grpo(fully_shard(TokenScorer(tiny_model()), mesh=mesh))
    with pytest.raises(ValueError, match=r"A TokenScorer is sharded with FSDP.*scorer\.model"):
        accumulate(loss, tokens, process_group=dist.group.WORLD)
    with pytest.raises(TypeError, match="sharding the loss with FSDP"):
        fully_shard(grpo(TokenScorer(tiny_model())), mesh=mesh)
    with pytest.raises(ValueError, match="A TokenScorer is sharded"):
        fully_shard(TokenScorer(tiny_model()), mesh=mesh)(uneven_rows())

    teacher = TokenScorer(tiny_model(), teacher_top_k=2)  # it needs no gradient
    expected = teacher(uneven_rows())["log_prob"]
    assert_close(fully_shard(teacher, mesh=mesh)(uneven_rows())["log_prob"], expected)

    scorer = TokenScorer(fully_shard(tiny_model(), mesh=mesh), value_head=True)
    with pytest.raises(ValueError, match=r"fully_shard\(scorer.value_head\)"):
        scorer(uneven_rows())
    fully_shard(scorer.value_head, mesh=mesh)
    (scorer(uneven_rows())["state_value"].sum() * (1 + 2 * rank)).backward()
    assert scorer.value_head.bias.grad.full_tensor() == 2 * uneven_rows()["token_mask"].sum()

    steps = TensorDict(x=torch.randn(4, 3), action=torch.arange(4) % 2, batch_size=[4])
    steps.update({key: torch.randn(4) for key in ("action_log_prob", "advantage", "value_target")})
    for pick, name in (
        (lambda actor, critic: actor, "ProbabilisticActor"),
        (lambda actor, critic: actor[0], "TensorDictModule"),
        (lambda actor, critic: critic, "TensorDictModule"),
        (lambda actor, critic: actor[0].module, "Boxing"),
    ):
        network = TensorDictModule(Boxing(3, 2), ["x"], ["logits"])
        actor = ProbabilisticActor(network, ["logits"], distribution_class=Categorical, return_log_prob=True)
        critic = TensorDictModule(torch.nn.Linear(3, 1), ["x"], ["state_value"])
        fully_shard(pick(actor, critic), mesh=mesh)
        with pytest.raises(ValueError, match=f"A {name} is sharded with FSDP"):
            ppo(actor, critic)(steps)


def test_sharding_that_would_lose_the_gradient_is_refused(tmp_path):
    on_ranks(refuses_what_fsdp_cannot_train, tmp_path)


def test_an_optimiser_built_at_any_time_gets_the_shards(tmp_path):
    on_ranks(keeps_the_root_sharded, tmp_path)


def test_ddp_and_fsdp_give_the_gradient_of_one_batch(tmp_path):
    on_ranks(gradients_of_one_batch, tmp_path)


def test_ddp_trains_a_model_with_unused_parameters(tmp_path):
    on_ranks(unused_parameters, tmp_path)


def test_sharded_samplers_may_finish_at_different_lengths(tmp_path):
    on_ranks(samples_of_unequal_length, tmp_path)
