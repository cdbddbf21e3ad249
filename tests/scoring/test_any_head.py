"""Every distribution of torch and TorchRL that can be an action, against its own results and sampling."""

import functools
import inspect
import math

import pytest
import torch
import torch.distributions as D
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torchrl import modules as rl
from torchrl.envs import ExplorationType, set_exploration_type

import objectives as o
from tests.actors import single
from tests.tools import close, grad, same
from tests.versions import ClipPPOLoss, drop_ins

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = 4000


def positive(x):
    return 2 + x.exp()


def real(x):
    return x


def matrix(x):
    return torch.diag_embed(1 + x.exp()) + 0.2


def mixture(loc, logits):
    return D.MixtureSameFamily(D.Categorical(logits=logits), D.Normal(loc, 1.0))


LOC_SCALE, LOGITS = {"loc": real, "scale": torch.exp}, {"logits": real}
SHAPES = {"concentration1": positive, "concentration0": positive}
ALLOWED, LISTED = torch.tensor([True, False, True]), torch.tensor([2, 0, -1])
MASKED = LOGITS | {"mask": lambda x: ALLOWED.expand(x.shape)}
SPARSE = LOGITS | {"indices": lambda x: LISTED.expand(x.shape).contiguous()}
# name: (how each parameter comes from three free numbers, the options)
HEADS = {
    **{
        name: (LOC_SCALE, {})
        for name in ("Normal", "Cauchy", "Gumbel", "Laplace", "LogNormal", "LogisticNormal")
    },
    **{name: (LOGITS, {}) for name in ("Bernoulli", "Categorical", "ContinuousBernoulli", "Geometric")},
    **{name: (LOGITS, {}) for name in ("OneHotCategorical", "OneHotCategoricalStraightThrough")},
    **{name: (LOGITS, {"total_count": 5}) for name in ("Binomial", "Multinomial", "NegativeBinomial")},
    **{
        name: (LOGITS, {"temperature": torch.tensor(2.0)})
        for name in ("RelaxedBernoulli", "RelaxedOneHotCategorical")
    },
    **{name: ({"scale": positive}, {}) for name in ("HalfCauchy", "HalfNormal")},
    **{name: ({"rate": positive}, {}) for name in ("Exponential", "Poisson")},
    **{name: ({"concentration": positive, "rate": positive}, {}) for name in ("Gamma", "InverseGamma")},
    **{name: (SHAPES, {}) for name in ("Beta", "Kumaraswamy")},
    "Categorical from probs": ({"probs": lambda x: x.softmax(-1)}, {}),
    "Chi2": ({"df": positive}, {}),
    "Dirichlet": ({"concentration": positive}, {}),
    "FisherSnedecor": ({"df1": positive, "df2": positive}, {}),
    "GeneralizedPareto": (
        {"loc": lambda x: 0 * x, "scale": positive, "concentration": lambda x: x.sigmoid() / 2},
        {},
    ),
    "LKJCholesky": ({"concentration": lambda x: positive(x[..., 0])}, {"dim": 3}),
    "LowRankMultivariateNormal": (
        {"loc": real, "cov_factor": lambda x: x[..., None], "cov_diag": positive},
        {},
    ),
    "MultivariateNormal": ({"loc": real, "covariance_matrix": matrix}, {}),
    "Pareto": ({"scale": lambda x: 0 * x + 1, "alpha": positive}, {}),
    "StudentT": ({"df": positive} | LOC_SCALE, {}),
    "Uniform": ({"low": lambda x: 0 * x + 1, "high": lambda x: 0 * x + 3}, {}),
    "VonMises": ({"loc": real, "concentration": positive}, {}),
    "Weibull": ({"scale": positive, "concentration": positive}, {}),
    "Wishart": ({"df": lambda x: 4 + positive(x[..., 0]), "covariance_matrix": matrix}, {}),
    "Independent": (LOC_SCALE, lambda loc, scale: D.Independent(D.Laplace(loc, scale), 1)),
    "MixtureSameFamily": ({"loc": real, "logits": real}, mixture),
    "TransformedDistribution": (
        LOC_SCALE,
        lambda loc, scale: D.TransformedDistribution(D.Normal(loc, scale), D.SigmoidTransform()),
    ),
    "rl.IndependentNormal": (LOC_SCALE, {}),
    "rl.TanhNormal": (LOC_SCALE, {"low": -2.0, "high": 3.0}),
    "rl.TanhNormal with tanh_loc": (LOC_SCALE, {"tanh_loc": True, "low": 0.0, "high": 2.0}),
    "rl.TruncatedNormal": (LOC_SCALE, {"low": 0.5, "high": 3.0}),
    "rl.OneHotCategorical": (LOGITS, {}),
    "rl.MaskedCategorical": (MASKED, {}),
    "rl.MaskedCategorical with indices": (SPARSE, {"padding_value": -1}),
    "rl.MaskedCategorical with neg_inf": (MASKED, {"neg_inf": -1e9}),
    "rl.MaskedOneHotCategorical": (MASKED, {}),
    "rl.MaskedOneHotCategorical with indices": (SPARSE, {"padding_value": -1}),
    "rl.Ordinal": ({"scores": real}, {}),
    "rl.OneHotOrdinal": ({"scores": real}, {}),
}
REFUSED = ("rl.Delta", "rl.TanhDelta")
NO_ACTIONS = {
    "Distribution",
    "ExponentialFamily",
    "rl.LLMMaskedCategorical",
}  # tokens have a layout of their own


class Free(nn.Module):
    """The same distribution at every step, so that the mean over steps estimates its entropy and KL."""

    def __init__(self, parameters):
        super().__init__()
        self.makers = list(parameters.values())
        self.free = nn.Parameter(0.3 * torch.randn(len(parameters), 3))

    def forward(self, seen):
        return tuple(make(x.expand(len(seen), 3)) for make, x in zip(self.makers, self.free, strict=True))


def class_of(name):
    return getattr(rl if name.startswith("rl.") else D, name.split()[0].removeprefix("rl."))


def actor_of(parameters, kind, **options):
    network = Module(Free(parameters), ["observation"], list(parameters))
    return single(network, kind, {key: key for key in parameters}, **options)


def acted(actor, size=SAMPLES):
    batch = TensorDict(observation=torch.zeros(size, 1), advantage=torch.randn(size, 1), batch_size=[size])
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        return actor(batch).clone()


def head(name, **extra):
    parameters, options = HEADS[name]
    return (
        actor_of(parameters, options)
        if callable(options)
        else actor_of(parameters, class_of(name), **options, **extra)
    )


def own_log_prob(actor, batch):
    return actor.get_dist(batch.clone()).log_prob(batch["action"]).reshape(len(batch), -1).sum(-1).detach()


def agrees(found, samples):
    assert abs(found - samples.mean()) < 5 * samples.std() / math.sqrt(len(samples)) + 1e-3


def test_no_distribution_is_left_out():
    found = {
        prefix + name
        for prefix, library in (("", D), ("rl.", rl))
        for name, kind in vars(library).items()
        if inspect.isclass(kind) and issubclass(kind, D.Distribution)
    }
    assert found <= {name.split()[0] for name in HEADS} | {*REFUSED, *NO_ACTIONS}


@pytest.mark.parametrize("name", HEADS)
def test_the_ratio_entropy_and_kl_are_the_distributions(name):
    actor = head(name)
    batch = acted(actor)
    old, (weight,) = own_log_prob(actor, batch), actor.parameters()
    weight.data += 0.1 * torch.randn_like(weight)
    loss = o.ppo(actor, None, entropy_coef=1.0, kl=o.KL(1.0, estimator="exact"))
    log_ratio, out = own_log_prob(actor, batch) - old, loss(batch)
    close(loss.decisions(batch).log_ratio, log_ratio, 2e-3)
    agrees(out["kl"], log_ratio.expm1() - log_ratio)
    fresh = acted(actor)
    assert abs(out["entropy"] + own_log_prob(actor, fresh).mean()) < 8 * old.std() / math.sqrt(SAMPLES) + 1e-3
    assert grad(out, weight).isfinite().all()


@pytest.mark.parametrize("name", HEADS)
def test_a_masked_step_is_absent_even_where_arguments_are_validated(name):
    actor = head(name)
    batch, (weight,) = acted(actor, 6), actor.parameters()
    weight.data += 0.1 * torch.randn_like(weight)
    loss = o.ppo(actor, None, entropy_coef=1.0, kl=o.KL(1.0, estimator="exact"))
    padded = torch.cat([batch, torch.zeros_like(batch[:2])]).set(("collector", "mask"), torch.arange(8) < 6)
    D.Distribution.set_default_validate_args(True)
    try:
        found, expected = loss(padded), loss(batch)
        assert loss(padded[6:])["total"] == 0
    finally:
        D.Distribution.set_default_validate_args(False)
    same(found, expected, 1e-4)
    same(grad(found, weight), grad(expected, weight), 1e-4)


@pytest.mark.parametrize("loss", [o.ppo, functools.partial(ClipPPOLoss, entropy_bonus=False)])
def test_a_dirichlet_that_validates_its_arguments_takes_padding(loss):
    actor = head("Dirichlet", validate_args=True)
    batch = acted(actor, 6)
    padded = torch.cat([batch, torch.zeros_like(batch[:2])]).set(("collector", "mask"), torch.arange(8) < 6)
    same(loss(actor, None)(padded)["loss_objective"], loss(actor, None)(batch)["loss_objective"], 1e-5)


@pytest.mark.parametrize("name", REFUSED)
def test_a_distribution_that_does_not_explore_is_refused(name):
    actor = actor_of({"param": real}, class_of(name))
    with pytest.raises(ValueError, match="always gives the same action"):
        o.ppo(actor, None)(acted(actor, 4))


@pytest.mark.parametrize(
    "loss",
    [
        lambda actor: o.ppo(actor, None, entropy_coef=1.0),
        lambda actor: ClipPPOLoss(actor, None, entropy_coeff=1.0),
    ],
)
def test_a_poissons_entropy_is_estimated_with_its_gradient(loss):
    actor = actor_of({"rate": lambda x: positive(x[..., 0])}, D.Poisson)
    out, (weight,) = loss(actor)(acted(actor, 40_000)), actor.parameters()
    log_probs = D.Poisson(positive(weight[0, 0])).log_prob(torch.arange(60.0))
    expected = -(log_probs.exp() * log_probs).sum()
    close(out["entropy"], expected.item(), 0.02)
    close(grad({"total": -out["loss_entropy"]}, weight), grad({"total": expected}, weight), 0.03)


@pytest.mark.parametrize(
    "loss", [lambda actor: o.ppo(actor, None, entropy_coef=1.0), lambda actor: ClipPPOLoss(actor, None)]
)
def test_indices_that_are_padded_have_the_entropy_of_the_listed_options(loss):
    network = Module(lambda seen: 0 * seen.expand(-1, 5), ["observation"], ["logits"])
    actor = single(
        network, rl.MaskedCategorical, {"logits": "logits", "indices": "options"}, padding_value=-1
    )
    batch = TensorDict(
        observation=[[1.0], [1.0]], options=[[0, 2, 4], [1, 3, -1]], advantage=[[1.0], [1.0]], batch_size=[2]
    )
    close(loss(actor)(actor(batch))["entropy"], (math.log(3) + math.log(2)) / 2)


@pytest.mark.parametrize(
    "options", [{"tanh_loc": False}, {"upscale": 2.0, "safe_tanh": True}, {"event_dims": 1}]
)
def test_an_option_that_changes_nothing_leaves_a_tanh_normal_as_it_is(options):
    plain = actor_of(LOC_SCALE, rl.TanhNormal)
    batch, spelt = acted(plain, 9), single(plain[0], rl.TanhNormal, **options)
    same(o.ppo(spelt, None, entropy_coef=1.0)(batch), o.ppo(plain, None, entropy_coef=1.0)(batch), 1e-6)


@pytest.mark.parametrize("how", ["option", "function", "closure"])
def test_an_exact_kl_is_refused_where_the_old_deviation_is_lost(how):
    if how == "function":
        drop_ins()  # an older TanhNormal takes no function
    scale = nn.Parameter(torch.ones(3))
    actor = {
        "option": lambda: actor_of({"loc": real}, rl.IndependentNormal, scale=scale),
        "function": lambda: actor_of({"loc": real}, rl.TanhNormal, scale=lambda loc: scale.expand_as(loc)),
        "closure": lambda: actor_of({"loc": real}, lambda loc: D.Normal(loc, scale)),
    }[how]()
    batch = acted(actor, 9)
    scale.data *= 2
    for loss in (o.ppo(actor, None, kl=o.KL(1.0, estimator="exact")), drop_ins().KLPENPPOLoss(actor, None)):
        with pytest.raises(ValueError, match="Its old value is lost"):
            loss(batch)
    assert o.ppo(actor, None, kl=o.KL(1.0))(batch)["kl"] > 0
    scale.requires_grad_(False)  # a constant is the same then and now
    assert o.ppo(actor, None, kl=o.KL(1.0, estimator="exact"))(batch)["kl"] == 0
