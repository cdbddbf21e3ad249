import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from objectives import GAE, Agents, Objective, Steps, TDError, TokenGAE, ValueNorm, ValueTerm, VTrace
from tests.advantages.test_vtrace import PEER, batch_of, results

CASES = {case["id"]: case for case in PEER["cases"] if case["part"] == "ValueNorm"}
TARGETS, MASK, VALUES = (
    torch.tensor(PEER["inputs_value_norm"][name], dtype=torch.float64)
    for name in ("value_target", "mask", "values")
)


def learnt():
    norm = ValueNorm()
    norm.update(torch.tensor([10.0, 50.0]))  # the mean is 30, and the std 20
    return norm


@pytest.mark.parametrize("group", [(), ("agents",)], ids=["steps", "agents"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_equals_torchrl(case, group):
    norm, found = ValueNorm(case["spec"]["beta"], eps=case["spec"]["eps"]), {"mean": [], "std": []}
    for targets, mask in zip(TARGETS, MASK, strict=True):
        norm.update(targets.masked_fill(mask == 0, torch.nan).unsqueeze(-1), mask)
        found = {name: [*before, getattr(norm, name).item()] for name, before in found.items()}

    values = VALUES.clone().requires_grad_()  # the peer's critic is in the rewards' units, and ours is not
    critic = TensorDictModule(
        lambda _: norm.normalize(values)[None], [(*group, "log_prob")], [(*group, "state_value")]
    )
    batch = TensorDict(
        log_prob=torch.zeros(1, 7), value_target=TARGETS[-1:], valid=MASK[-1:], batch_size=[1, 7]
    )
    layout = (Agents if group else Steps)(mask="valid")
    loss = Objective(None, terms=[ValueTerm(critic, coef=1.0, value_norm=norm)], layout=layout)
    total = loss(TensorDict(agents=batch, batch_size=[1]) if group else batch)["total"]
    total.backward()
    found |= {
        "loss": total.item(),
        "grad": values.grad.tolist(),
        "denormalized": norm.denormalize(VALUES).tolist(),
    }
    found["normalized"] = (MASK[-1] * norm.normalize(TARGETS[-1])).tolist()
    torch.testing.assert_close(found, case["expected"], rtol=1e-6, atol=1e-7)
    assert norm.mean.item() == found["mean"][-1]


@pytest.mark.parametrize("layout", [Steps(), Agents()], ids=["steps", "agents"])
@pytest.mark.parametrize(
    "make", [lambda **o: GAE(None, gamma=0.9, lmbda=0.8, **o), lambda **o: VTrace(None, None, gamma=0.9, **o)]
)
def test_advantages_are_in_the_units_of_the_rewards(make, layout):
    standard = batch_of(layout)
    for key in [key for key in standard.keys(True, True) if "state_value" in key]:
        standard[key] = (standard[key] - 30) / 20
    found = results(make(layout=layout, value_norm=learnt())(standard), layout)
    torch.testing.assert_close(found, results(make(layout=layout)(batch_of(layout)), layout))


def test_priorities_and_token_advantages_are_too():
    batch = TensorDict(state_value=torch.tensor([1.0]), value_target=torch.tensor([45.0]), batch_size=[1])
    assert TDError(None, value_norm=learnt())(batch)["td_error"].item() == 5
    tokens = TensorDict(
        token_mask=torch.tensor([[False, True, True]]),
        state_value=torch.tensor([[9.0, 0, 1]]),
        next={"reward": torch.tensor([60.0])},
        batch_size=[1],
    )
    assert TokenGAE(None, gamma=1, lmbda=0, value_norm=learnt())(tokens)["advantage"].tolist() == [
        [0, 20, 10]
    ]


def test_it_is_the_identity_until_it_has_seen_a_target():
    norm = ValueNorm()
    norm.update(torch.ones(3), torch.zeros(3, dtype=torch.bool))
    assert norm.denormalize(torch.tensor([2.0])).item() == 2


def test_large_targets_with_a_small_spread_survive_a_cast_and_a_checkpoint():
    norm, other = ValueNorm(), ValueNorm()
    norm.update(torch.tensor([1e6 - 1, 1e6 + 1]))
    other.half().load_state_dict(norm.bfloat16().state_dict())
    assert other.normalize(torch.tensor([1e6 + 2])).tolist() == [2]


@pytest.mark.parametrize(
    ("targets", "mask", "message"),
    [(torch.tensor([1.0, torch.inf]), None, "infinity"), (torch.ones(2, 3), torch.ones(3), "does not fit")],
)
def test_bad_targets_are_refused_and_change_nothing(targets, mask, message):
    norm = learnt()
    with pytest.raises(ValueError, match=message):
        norm.update(targets, mask)
    assert norm.mean == 30 and norm.std == 20
