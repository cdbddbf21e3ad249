"""A user's own PPO step, and a way to train with it both eagerly and traced."""

import warnings

import torch
from torchrl.envs import ExplorationType, set_exploration_type

from objectives import GAE, EntropyTerm, Rescore, ValueTerm, ppo, trace
from objectives.networks import make_actor, make_critic
from objectives_envs import make_env


class Training:
    """Composite PPO with clipping and Adam, on 68 steps of golf."""

    def __init__(self, device="cpu", **adam):
        torch.manual_seed(0)
        env = make_env("golf", num_envs=17, seed=0)
        self.actor, self.critic = make_actor(env, hidden=(8,)), make_critic(env, hidden=(8,))
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            rollout = Rescore(self.actor)(env.rollout(4, self.actor, break_when_any_done=False))
        self.batch = GAE(self.critic, gamma=0.9, lmbda=0.9)(rollout).reshape(-1).to(device)
        self.loss = ppo(self.actor, self.critic, entropy_coef=0.01).to(device)
        self.optimizer = torch.optim.Adam(self.loss.parameters(), **{"lr": 0.02, "eps": 1e-5} | adam)
        self.max_norm = 0.5

    def step(self, minibatch):
        out = self.loss(minibatch)
        self.optimizer.zero_grad()
        out["total"].backward()
        out["grad_norm"] = torch.nn.utils.clip_grad_norm_(self.loss.parameters(), self.max_norm)
        self.optimizer.step()
        return out.detach()

    def minibatches(self):
        """Three epochs, each with a short last minibatch."""
        return [each for _ in range(3) for each in self.batch[torch.randperm(68)].split(24)]

    def state(self):
        return self.loss.state_dict(), [weight.grad for weight in self.loss.parameters()]


def set_rate(training):
    training.optimizer.param_groups[0]["lr"] *= 0.1  # in place, if it is a tensor


def replace_term(training):
    training.loss.terms["critic"] = ValueTerm(training.critic, coef=3.0)
    training.loss.terms["entropy"] = EntropyTerm(0.5)


def compare(make, change=None, *, lazy=False, **tolerance):
    """Train for three calls both ways, with `change` before the last, and assert equal results.

    Returns:
        The number of steps in the last call that were replayed, and the warnings of `trace`.
    """
    results = []
    for is_traced in (False, True):
        torch.manual_seed(0)
        training, outputs = make(), []
        eager = training.step
        update = trace(eager) if is_traced else lambda minibatches, step=eager: list(map(step, minibatches))
        with warnings.catch_warnings(record=True, action="always") as caught:
            for call in range(3):
                if change is not None and call == 2:
                    change(training)
                minibatches = training.minibatches()
                with Backwards() as backwards:
                    outputs += (last := update(iter(minibatches) if lazy else minibatches))
        results.append((outputs, training.state(), torch.get_rng_state()))
    assert [type(output) for output in results[1][0]] == [type(output) for output in results[0][0]]
    torch.testing.assert_close(*map(plain, reversed(results)), **{"rtol": 1e-4, "atol": 1e-5} | tolerance)
    return len(last) - backwards.count, [str(w.message) for w in caught if str(w.message).startswith("trace")]


class Backwards:
    """Counts the calls of `Tensor.backward`, of which a replay makes none."""

    def __enter__(self):
        self.count, self.original = 0, torch.autograd.backward
        torch.autograd.backward = self
        return self

    def __call__(self, *args, **kwargs):
        self.count += 1
        return self.original(*args, **kwargs)

    def __exit__(self, *_):
        torch.autograd.backward = self.original


def plain(value):
    if hasattr(value, "items"):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value
