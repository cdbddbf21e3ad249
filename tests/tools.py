"""Small helpers for writing cases by hand."""

import torch
from tensordict import TensorDict

import objectives as o


def f64(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def batch_of(**entries):
    """A batch of rows from lists. `log_prob` has a gradient, and `old_log_prob` is 0 unless given."""
    entries = {k: f64(v, grad=k == "log_prob") if isinstance(v, list) else v for k, v in entries.items()}
    if "log_prob" in entries:
        entries.setdefault("old_log_prob", torch.zeros_like(entries["log_prob"]))
    first = next(value for value in entries.values() if isinstance(value, torch.Tensor))
    return TensorDict(entries, first.shape[:1])


def policy_loss(surrogate=None, **options):
    return o.Objective(None, terms=[o.PolicyTerm(surrogate or o.Clip(0.2))], **options)


def grad(out, *inputs):
    found = torch.autograd.grad(out["total"], inputs, materialize_grads=True)
    return found[0] if len(inputs) == 1 else found


def close(found, expected, tolerance=1e-4):
    """By default to four decimals, as worked examples are written."""
    expected = torch.as_tensor(expected, dtype=found.dtype)
    torch.testing.assert_close(found.detach().reshape(expected.shape), expected, rtol=0, atol=tolerance)


def same(found, expected, tolerance=1e-10):
    """Two outputs, or two lists of gradients."""
    if isinstance(found, TensorDict):
        found, expected = found.detach().to_dict(), expected.detach().to_dict()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def fixed_actor(kind, **parameters):
    """An actor that ignores its input, so that its distribution's parameters are its weights."""
    from tensordict.nn import TensorDictModule

    from tests.actors import single

    class Fixed(torch.nn.ParameterDict):
        def __call__(self, observation):
            return tuple(self[key].expand(len(observation), *self[key].shape) for key in parameters)

    weights = Fixed({key: torch.nn.Parameter(torch.as_tensor(value)) for key, value in parameters.items()})
    return single(TensorDictModule(weights, ["observation"], list(parameters)), kind), weights
