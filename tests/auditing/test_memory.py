"""A critic with a memory of its own."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import GymEnv, InitTracker, TransformedEnv
from torchrl.modules import LSTMModule, OneHotCategorical, ValueOperator

import objectives as o
from tests.actors import single
from tests.versions import Collector


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("primed", "run", "message"), [(False, False, "lacks"), (True, False, "only zeros"), (True, True, None)]
)
def test_a_state_that_the_collector_never_wrote_is_named(primed, run, message):
    memory = LSTMModule(4, 3, in_key="observation", out_key="recall")
    critic = TensorDictSequential(memory, ValueOperator(torch.nn.Linear(3, 1), ["recall"]))
    actor = single(TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["logits"]), OneHotCategorical)
    env = TransformedEnv(GymEnv("CartPole-v1"), InitTracker())
    if primed:
        env.append_transform(memory.make_tensordict_primer())
    policy = TensorDictSequential(actor, critic) if run else actor
    collector = Collector(env, policy, frames_per_batch=24, auto_register_policy_transforms=False)
    batch = o.GAE(critic, gamma=0.9, lmbda=0.9)(next(iter(collector)))
    findings = o.audit(o.ppo(actor, critic), batch).findings
    assert {finding.check for finding in findings} == ({"recurrent"} if message else set())
    assert all(message in finding.message and "recurrent_state" in finding.message for finding in findings)
