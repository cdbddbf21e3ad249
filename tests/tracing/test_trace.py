"""`trace(step)` gives what `step` gives: replayed where it can be, and otherwise eagerly with one warning."""

import itertools
import multiprocessing
import random
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch import nn

from objectives import trace
from tests.tracing.training import Training, compare, plain, replace_term, set_rate

SCALE, CALLS = 1.0, 0


def narrow_clip(training):
    training.loss.terms["objective"].surrogate.eps = 0.01


@pytest.mark.parametrize(
    ("adam", "change"),
    [
        ({}, set_rate),
        ({"fused": True}, set_rate),
        ({"fused": True, "lr": torch.tensor(0.02)}, set_rate),
        ({"foreach": True}, replace_term),
        ({"fused": True}, narrow_clip),
    ],
)
def test_composite_ppo_with_a_short_last_minibatch_follows_a_change(adam, change):
    def make():
        return Training(**{name: v.clone() if torch.is_tensor(v) else v for name, v in adam.items()})

    replayed, warned = compare(make, change)
    assert not warned and replayed >= 5


class Regression:
    """A step without our losses. `extra` changes the hidden features, and `after` runs behind the step."""

    def __init__(self, extra=lambda self, x: x, after=lambda self, loss: loss.detach(), layer=nn.Identity):
        global SCALE, CALLS
        SCALE, CALLS = 1.0, 0
        random.seed(0), np.random.seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), layer(), nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.01, momentum=0.9)
        self.extra, self.after, self.number, self.log = extra, after, 1.0, []
        self.tensor, self.array = torch.tensor(1.0), np.ones(1, np.float32)
        self.counter, self.items = itertools.count(), iter(range(100))
        self.numpy, self.generator = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def step(self, minibatch):
        hidden = self.extra(self, self.net[:2](minibatch["x"])) * SCALE * self.number * self.tensor
        loss = (self.net[2](hidden * torch.tensor(self.array)) - minibatch["y"]).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.after(self, loss)

    def minibatches(self):
        return list(TensorDict(x=torch.randn(60, 3), y=torch.randn(60, 1), batch_size=[60]).split(5))

    def state(self):
        return self.net.state_dict(), self.log, self.tensor, CALLS, self.generator.get_state()


def with_norm_and_dropout():
    return Regression(layer=lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3)))


CHANGES = {
    "an attribute": lambda t: setattr(t, "number", 0.5),
    "a global": lambda t: globals().update(SCALE=0.5),
    "a tensor, in place": lambda t: t.tensor.fill_(0.5),
    "a replaced tensor": lambda t: setattr(t, "tensor", torch.tensor(0.5)),
    "an array": lambda t: t.array.fill(0.5),
    "a replaced module": lambda t: t.net.__setitem__(1, nn.Tanh()),
    "replaced data": lambda t: setattr(t.net[0].weight, "data", torch.ones(4, 3)),
    "loaded weights": lambda t: t.net[0].load_state_dict(nn.Linear(3, 4).state_dict()),
    "eval mode": lambda t: t.net.eval(),
    "requires_grad": lambda t: t.net[0].requires_grad_(False),
    "a hook": lambda t: t.net[2].register_forward_hook(lambda module, inputs, out: out.tanh()),
    "a gradient's hook": lambda t: t.net[0].weight.register_hook(lambda gradient: -gradient),
    "a new optimiser": lambda t: setattr(t, "optimizer", torch.optim.RMSprop(t.net.parameters())),
    "another output": lambda t: setattr(t, "after", lambda _, loss: {"a": (loss.detach(), None), "n": 3}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_calls_takes_effect_and_is_replayed(name):
    replayed, warned = compare(with_norm_and_dropout, CHANGES[name])
    assert replayed >= 9 and not warned


def test_a_number_in_a_closure_takes_effect():
    def make():
        factor = 1.0

        def halve():
            nonlocal factor
            factor /= 2

        training = Regression(lambda _, x: x * factor)
        training.halve = halve
        return training

    assert compare(make, lambda training: training.halve(), lazy=True) == (10, [])


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x.unsqueeze(-1))[0][:, -1]


def keep_average(self, loss):
    with torch.no_grad():
        self.tensor.lerp_(self.net[2].weight.abs().mean(), 0.1)


REPLAYED = {
    "nn.LSTM": {"layer": lambda: Recurrent(1, 4, batch_first=True)},
    "layer norm": {"layer": lambda: nn.LayerNorm(4)},
    "a generator of its own": {"extra": lambda t, x: x + torch.randn(x.shape, generator=t.generator)},
    "checked arguments": {"extra": lambda _, x: torch.distributions.Normal(x, 1.0).log_prob(x.tanh())},
    "a shape changed in place": {"extra": lambda _, x: (x + 1).unsqueeze_(0).squeeze_(0)},
    "a write through a view": {"extra": lambda _, x: (y := x + 1, y[:, 0].mul_(2))[0]},
    "work behind the optimiser": {"after": keep_average},
}


@pytest.mark.parametrize("name", REPLAYED)
def test_what_is_replayed(name):
    assert compare(lambda: Regression(**REPLAYED[name])) == (11, [])


def count_in_attribute(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * (2 if self.calls % 9 == 0 else 1)


def count_in_global(self, x):
    global CALLS
    CALLS += 1
    return x


def count_in_array(self, x):
    self.counts = counts = getattr(self, "counts", np.zeros(5000))
    counts += 1
    return x * (2 if counts[0] % 9 == 0 else 1)


def count_in_import(self, x):
    import counted_by_a_step

    counted_by_a_step.calls[0] += 1
    return x


def count_in_module(self, x):
    self.module = module = getattr(self, "module", None) or types.ModuleType("held")
    module.calls = getattr(module, "calls", 0) + 1
    return x


def count_in_shared_value(self, x):
    self.shared = shared = getattr(self, "shared", None) or multiprocessing.Value("i", 0)
    shared.value += 1
    return x


def schedule(self, loss):
    self.scheduler = getattr(self, "scheduler", None) or torch.optim.lr_scheduler.StepLR(self.optimizer, 9)
    self.scheduler.step()


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(np.tanh(gradient.numpy()))


def sometimes(chance):
    return {"extra": lambda training, x: x * 2 if chance(training) else x}


EAGER = {
    "item": ({"after": lambda _, loss: loss.item()}, r".item()"),
    "tolist": (sometimes(lambda t: t.net[0].bias.tolist()[0] > 9), "reads a tensor"),
    "a flag behind the optimiser": ({"after": lambda _, loss: bool(loss > 0)}, "reads a tensor"),
    "a boolean index": ({"extra": lambda _, x: x + x[x > 0].mean()}, "depends on the data"),
    "a counter": ({"extra": count_in_attribute}, '"calls"'),
    "a global counter": ({"extra": count_in_global}, "a global variable"),
    "a counter in an array": ({"extra": count_in_array}, "an array"),
    "a counter in a module that it imports": ({"extra": count_in_import}, "a Python list"),
    "a counter in a module that it holds": ({"extra": count_in_module}, '"calls"'),
    "a counter in shared memory": ({"extra": count_in_shared_value}, "an array"),
    "itertools.count": (sometimes(lambda t: next(t.counter) % 9 == 8), "an iterator"),
    "an iterator": (sometimes(lambda t: next(t.items) % 9 == 8), "an iterator"),
    "random": (sometimes(lambda t: random.random() < 0.1), "random generator"),
    "np.random": (sometimes(lambda t: np.random.rand() < 0.1), "random generator"),
    "a numpy generator": (sometimes(lambda t: t.numpy.random() < 0.1), "random generator"),
    "a log": ({"after": lambda t, loss: t.log.append(loss.detach())}, "a Python list"),
    "a replaced average": ({"after": lambda t, x: setattr(t, "tensor", x.detach().tanh())}, '"tensor"'),
    "a scheduler": ({"after": schedule}, "it changes"),
    "a seed": ({"extra": lambda _, x: (torch.manual_seed(1), x + torch.rand(4))[1]}, "another result"),
    "numpy in backward": ({"extra": lambda _, x: ThroughNumpy.apply(x)}, "differ from one step"),
    "an object": ({"after": lambda _, loss: Holder(loss=loss.detach())}, "returns a Holder"),
}


class Holder(types.SimpleNamespace):
    def items(self):
        return vars(self).items()


@pytest.mark.parametrize("name", EAGER)
def test_what_runs_eagerly_with_one_warning(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "counted_by_a_step", module := types.ModuleType("counted_by_a_step"))
    module.calls = [0]
    options, reason = EAGER[name]
    replayed, (warning,) = compare(lambda: Regression(**options))
    assert replayed == 0 and reason in warning


class Scheduled(Regression):
    """Its iterable changes a number before every `period` minibatches."""

    period = 6

    def minibatches(self):
        for index, minibatch in enumerate(super().minibatches()):
            if index % self.period == 0:
                self.number *= 0.9
            yield minibatch


def test_what_the_iterable_changes_takes_effect():
    assert compare(Scheduled) == (8, [])
    assert compare(type("Always", (Scheduled,), {"period": 1}))[0] == 0


class ScheduledByEpoch(Regression):
    def minibatches(self):
        made = list(super().minibatches())
        for epoch in (made[:6], made[6:]):
            self.number *= 0.9
            yield from epoch


def test_what_the_iterable_changes_between_two_lists_takes_effect():
    assert compare(ScheduledByEpoch) == (8, [])


def test_steps_whose_outputs_are_skipped_still_count():
    eager, traced = Training(fused=True), Training(fused=True)
    minibatches = eager.minibatches() * 2
    found = trace(traced.step)(minibatches, skip_outputs=14)
    torch.testing.assert_close(plain(found), plain([eager.step(each) for each in minibatches][14:]))
    torch.testing.assert_close(plain(traced.state()), plain(eager.state()))


class Varied(Regression):
    def __init__(self, vary, **options):
        super().__init__(**options)
        self.vary = vary

    def minibatches(self):
        return [self.vary(index, each) for index, each in enumerate(super().minibatches())]


def test_a_rare_branch_on_a_flag_runs_the_step_itself():
    def vary(index, minibatch):
        return minibatch.set("x", minibatch["x"] * (1000 if index == 7 else 1))

    assert compare(lambda: Varied(vary, extra=lambda _, x: x * 0 if x.max() > 50 else x)) == (10, [])


def test_minibatches_that_differ_in_more_than_their_size_are_told_apart():
    def vary(index, minibatch):
        if index < 4:  # one tensor under two keys
            return minibatch.set("y", minibatch["x"])
        return minibatch.set("y", torch.randn(5, 3) if index < 8 else torch.randn(3, 5).t())

    assert compare(lambda: Varied(vary)) == (9, [])


@pytest.mark.parametrize("calls", ["ddddxxxx", "dddddd dxxx", "xxxxxx dxxx", "xxxxxx dddx", "xdxdxxxx"])
@pytest.mark.parametrize("reads_it_at_first", [True, False])
def test_an_entry_is_not_taken_for_the_tensor_that_the_step_reads_directly(calls, reads_it_at_first):
    default, direct = torch.ones(2), [reads_it_at_first]
    update = trace(lambda each: each["w"].sum() / (default if direct[0] else each["w"]).sum())
    for call in calls.split():
        weights = [default if kind == "d" else 3 * default for kind in call]
        found = update([TensorDict(w=each, batch_size=[2]) for each in weights])
        assert found == [each[0] if direct[0] else 1 for each in weights]
        direct[0] = True


@pytest.mark.parametrize(
    "vary", [lambda _, each: lazy_stack(list(each)), lambda _, each: each.set_non_tensor("name", "a")]
)
def test_a_minibatch_that_is_not_plain_tensors_runs_eagerly(vary):
    replayed, (warning,) = compare(lambda: Varied(vary))
    assert replayed == 0 and "Pass plain TensorDicts" in warning


@pytest.mark.parametrize("in_place", [False, True])
def test_what_the_step_stores_in_its_minibatch_is_stored(in_place):
    def train(wrap):
        torch.manual_seed(0)
        training = Regression()

        def step(minibatch):
            minibatch["guess"] = training.net(minibatch["x"])
            minibatch["y"] = minibatch["y"].mul_(0.5) if in_place else minibatch["y"] * 0.5
            return training.step(minibatch)

        minibatches = training.minibatches()
        return plain([wrap(step)(minibatches * 3), minibatches])

    with pytest.warns(UserWarning, match="in place") if in_place else warnings.catch_warnings(action="error"):
        torch.testing.assert_close(train(trace), train(lambda step: lambda each: list(map(step, each))))


def test_gradients_that_are_left_to_add_up_run_eagerly():
    class Accumulating(Regression):
        def step(self, minibatch):
            self.net(minibatch["x"]).square().mean().backward()
            if len(minibatch) < 5:
                self.optimizer.step()
                self.optimizer.zero_grad()

        def minibatches(self):
            return [each[: 5 - (i % 4 == 3)] for i, each in enumerate(super().minibatches())]

    assert "no optimiser step" in compare(Accumulating)[1][0]


def test_an_error_in_the_step_is_raised_and_the_next_call_works():
    training = Regression(lambda t, x: x if t.number else 1 / 0)
    update = trace(training.step)
    update(training.minibatches())
    training.number = 0
    with pytest.raises(ZeroDivisionError):
        update(training.minibatches())
    training.number = 1.0
    assert len(update(training.minibatches())) == 12 and update([]) == []


def test_a_whole_batch_is_refused():
    with pytest.raises(TypeError, match="iterable of minibatches"):
        trace(print)(TensorDict(x=torch.zeros(4), batch_size=[4]))


def test_without_a_compiler_it_warns_and_replays():
    eager, traced = ((torch.manual_seed(0), Regression())[1] for _ in range(2))
    minibatches = eager.minibatches()
    missing = {"cpp.cxx": (None, "no-such-compiler"), "force_disable_caches": True}
    with torch._inductor.config.patch(missing), pytest.warns(UserWarning, match="without compiling it"):
        found = trace(traced.step, compile=True)(minibatches)
    torch.testing.assert_close(found, [eager.step(each) for each in minibatches])
