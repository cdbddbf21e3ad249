"""How far ways of scoring tokens in half precision are from float64."""

import torch

from objectives.lm import score_tokens


def sliced(hidden, weight, tokens, temperature):
    return score_tokens(hidden, weight, tokens, temperature=temperature).log_prob


def plainly(hidden, weight, tokens, temperature):
    """The model's own head, and then a softmax in float32 at least."""
    logits = (hidden @ weight.T).to(torch.promote_types(hidden.dtype, torch.float32))
    return (logits / temperature).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def errors(scorers, *, dtype=torch.bfloat16, device="cpu", sharpness=1.0, temperature=1.0, pull=1.0):
    """For each scorer, the relative errors of the log-probs and of both gradients."""
    hidden, weight = torch.randn(4, 32, 64).to(dtype), (sharpness / 4 * torch.randn(3000, 64)).to(dtype)
    tokens = torch.distributions.Categorical(logits=hidden.float() @ weight.float().T).sample()
    advantage = pull * torch.randn(4, 32)

    def result(scorer, device, dtype):
        leaves = [x.to(device, dtype).requires_grad_() for x in (hidden.clone(), weight.clone())]
        log_prob = scorer(*leaves, tokens.to(device), temperature)
        gradients = torch.autograd.grad((advantage.to(device) * log_prob).sum(), leaves)
        return [x.detach().cpu().double() for x in (log_prob, *gradients)]

    exact = result(plainly, "cpu", torch.float64)
    found = [zip(result(scorer, device, dtype), exact, strict=True) for scorer in scorers]
    return torch.tensor([[(x - y).norm() / y.norm() for x, y in pairs] for pairs in found])
