import pytest
import torch
from tensordict import TensorDict
from torchrl import data as specs
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type

from objectives import GAE, Agents, Rescore, Steps, ppo
from objectives.recipes.ppo import make_actor, make_critic
from objectives.recipes.ppo.heads import make_head
from objectives.recipes.ppo.networks import has_agents
from objectives.recipes.ppo.policy import Policy
from objectives_envs import GymBatch, make_env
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
