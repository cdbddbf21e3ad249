import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl import data as specs
from torchrl.envs import ExplorationType, GymEnv, InitTracker, set_exploration_type
from torchrl.modules import get_primers_from_module

from objectives import GAE, Agents, Rescore, Steps, ppo
from objectives.networks.heads import make_head
from objectives.networks.specs import has_agents
from objectives.recipes.ppo import make_actor, make_critic
from objectives.recipes.ppo.policy import Policy
from objectives_envs import GymBatch, make_env
from tests.envs.tasks import Echo, Vault
from tests.envs.test_gym_batch import ACTION_SPACES, Counter

ENVS = {
    name: lambda space=space: GymBatch(lambda: Counter(space), 3) for name, space in ACTION_SPACES.items()
}
ENVS |= {name: lambda name=name: make_env(name, num_envs=3, seed=0) for name in ("golf", "vmas:balance")}
ENVS["TorchRL's own, one-hot and unbatched"] = lambda: GymEnv("CartPole-v1")


def shaken(actor, size=0.3):
    for parameter in actor.parameters():
        parameter.data += size * torch.randn_like(parameter)
    return actor


def collect(env, policy, steps=6):
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        return env.rollout(steps, policy, break_when_any_done=False)


@pytest.mark.parametrize("tanh", [False, True])
@pytest.mark.parametrize("name", ENVS)
def test_the_heads_fit_the_spec_and_train_from_a_ratio_of_1(name, tanh):
    env = ENVS[name]()
    actor, critic = shaken(make_actor(env, tanh=tanh)), make_critic(env)
    layout = Agents() if has_agents(env) else Steps()
    loss = ppo(actor, critic, entropy_coef=0.01, layout=layout)
    out = loss(GAE(critic, gamma=0.9, lmbda=0.9, layout=layout)(collect(env, actor)))
    out["total"].backward()
    assert abs(out["kl_approx"]) < 1e-3 and out["clip_fraction"] == 0
    assert all(p.grad.isfinite().all() and p.grad.any() for p in loss.parameters())


@pytest.mark.parametrize("tanh", [False, True])
@pytest.mark.parametrize("name", ENVS)
def test_the_policy_takes_the_actors_likeliest_action(name, tanh):
    env = ENVS[name]()
    actor, state = shaken(make_actor(env, tanh=tanh)), env.reset()
    with torch.no_grad():
        fast, plain = Policy(actor, None)(state.clone()), actor(state.clone())
    for key, spec in env.full_action_spec.items(True, True):
        if isinstance(spec, specs.BoundedContinuous) and key != ("action", "aim"):  # golf does not clip it
            plain[key] = plain[key].clamp(spec.low, spec.high)
    for key in (*env.action_keys, *actor[0].out_keys):
        torch.testing.assert_close(fast[key], plain[key], check_dtype=False)


@pytest.mark.parametrize(("name", "tanh"), [("multi-discrete", False), ("box", False), ("box", True)])
def test_the_policy_samples_from_the_actors_distribution(name, tanh):
    env = ENVS[name]()
    actor = shaken(make_actor(env, tanh=tanh))
    states = TensorDict(observation=torch.ones(20_000, 3), batch_size=[20_000])
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        fast, plain = (act(states.clone())["action"].float() for act in (Policy(actor, None), actor))
    assert ((fast.mean(0) - plain.mean(0)).abs() <= 0.05 * plain.std(0)).all()
    torch.testing.assert_close(fast.std(0), plain.std(0), rtol=0.08, atol=0)


def test_rescoring_gives_a_first_ratio_of_1_where_a_tanh_saturates():
    env = make_env("Pendulum-v1", num_envs=8, seed=0)
    actor = make_actor(env, tanh=True)
    actor[0].heads[0].layer.bias.data.fill_(10.0)
    batch = Rescore(actor)(collect(env, Policy(actor, None)))
    assert batch["action"].eq(2).any()
    out = ppo(actor, None)(batch.set("advantage", torch.ones(batch.shape)))
    assert out["kl_approx"] == 0 and out["total"] == -1


def test_weights_start_orthogonal_and_the_policy_near_uniform():
    actor = make_actor(make_env("golf"), hidden=(16, 16))
    weight = actor[0].trunk[1].weight.detach()
    torch.testing.assert_close(weight @ weight.T, 2 * torch.eye(16), atol=1e-5, rtol=0)
    assert actor(make_env("golf").reset())["params", "action", "club", "logits"].abs().max() < 0.05


@pytest.mark.parametrize("central", [False, True])
def test_only_a_central_critic_sees_the_other_agents(central):
    env = make_env("vmas:balance", num_envs=2, seed=0)
    critic, state = make_critic(env, central=central), env.reset()
    before = critic(state.clone())["agents", "state_value"]
    state["agents", "observation"][:, 1] += 1
    assert torch.equal(critic(state)["agents", "state_value"][:, 0], before[:, 0]) != central


def test_bf16_rounds_the_hidden_layers_and_keeps_the_heads_in_float32():
    env = make_env("CartPole-v1", num_envs=4, seed=0)
    plain, half, state = shaken(make_actor(env)), make_actor(env, bf16=True), env.reset()
    half.load_state_dict(plain.state_dict())
    exact, rounded = (actor(state.clone())["logits"] for actor in (plain, half))
    assert not torch.equal(exact, rounded)
    torch.testing.assert_close(rounded, exact, atol=0.1, rtol=0)


def test_a_spec_without_a_head_is_named():
    with pytest.raises(ValueError, match="no policy head for a MultiOneHot"):
        make_head(specs.MultiOneHot([2, 3]), 4, tanh=False)


@pytest.mark.parametrize("tanh", [False, True])
def test_each_dimension_is_scaled_by_its_own_bounds(tanh):
    inf, most = np.inf, np.finfo(np.float32).max
    space = spaces.Box(np.float32([0, -inf, 50, -inf, -most, 7]), np.float32([1000, inf, inf, -20, most, 7]))
    env = GymBatch(lambda: Echo(actions=space))
    actor, states = (
        make_actor(env, tanh=tanh),
        TensorDict(observation=torch.zeros(4000, 3), batch_size=[4000]),
    )
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = Policy(actor, None)(states)
    action = batch["action"]
    spread = torch.tensor([314.0 if tanh else 500.0, 1, 1, 1, 1, 1])  # the tanh of a unit normal has 0.628
    assert ((action.mean(0) - torch.tensor([500, 0, 51, -21, 0, 7])).abs() < 0.1 * spread).all()
    torch.testing.assert_close(action.std(0), spread, rtol=0.05, atol=0)
    assert not tanh or 0 <= action[:, 0].min() < action[:, 0].max() <= 1000

    first = torch.distributions.Normal(*((0.0, 1.0) if tanh else (500.0, 500.0)))
    if tanh:
        squash = [torch.distributions.TanhTransform(), torch.distributions.AffineTransform(500, 500)]
        first = torch.distributions.TransformedDistribution(first, squash)
    rest = torch.distributions.Normal(torch.tensor([0.0, 51, -21, 0, 7]), 1).log_prob(action[:, 1:]).sum(-1)
    found = Rescore(actor, into="scored")(batch)["scored"]
    torch.testing.assert_close(found, first.log_prob(action[:, 0]) + rest, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        ((10, 10, 4), 4),
        ((3, 20, 16), 3),
        ((40, 36), 1),
        ((2, 12, 12, 3), 6),
        ((10, 10, 10), 10),
        ((2, 2, 1), None),
    ],
)
def test_an_image_gets_a_cnn_wherever_its_channels_are(shape, channels):
    env = GymBatch(lambda: Echo(spaces.Box(0, 255, shape, np.uint8)), 2, flatten=False)
    actor = make_actor(env)
    assert next((m.in_channels for m in actor.modules() if isinstance(m, torch.nn.Conv2d)), None) == channels
    assert actor(env.reset())["action"].shape == (2,)


def test_the_loss_runs_a_shared_encoder_once_and_both_train_it():
    env = make_env(Vault, num_envs=3, seed=0, flatten=False)
    actor, calls = shaken(make_actor(env, memory="gru")), []
    critic, encoder = make_critic(env, actor=actor), actor[0][0].encoder
    batch = GAE(critic, gamma=0.9, lmbda=0.9)(collect(env, actor, steps=9))
    encoder.register_forward_hook(lambda *_: calls.append(None))
    out = ppo(actor, critic)(batch)
    assert len(calls) == 1 and abs(out["kl_approx"]) < 1e-5
    for name in ("loss_objective", "loss_critic"):
        assert torch.autograd.grad(out[name], next(encoder.parameters()), retain_graph=True)[0].any()


def test_memory_on_torchrls_environment_asks_for_its_transforms_and_then_works():
    env = GymEnv("CartPole-v1")
    actor = shaken(make_actor(env, memory="lstm"))
    with pytest.raises(KeyError, match="InitTracker"):
        collect(env, actor)
    env = env.append_transform(InitTracker()).append_transform(get_primers_from_module(actor))
    batch = collect(env, actor, steps=80)
    assert batch["is_init"].sum() > 1 and torch.equal(
        batch["recurrent_state"].any(-1), ~batch["is_init"][:, 0]
    )
    assert abs(ppo(actor, None)(batch.set("advantage", torch.ones(80)))["kl_approx"]) < 1e-6
