"""Our learner beside RLlib's own. RLlib builds both, and Ray is never started."""

import math

import pytest

pytest.importorskip("ormsgpack")

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

import objectives as o
from objectives.compat.rllib import PPOLearner

pytestmark = pytest.mark.filterwarnings("ignore")

SEEN, CHOICE, BOX = spaces.Box(-1, 1, (3,)), spaces.Discrete(4), spaces.Box(-1, 1, (2,))
ACTIONS = {"discrete": CHOICE, "dict": spaces.Dict(a=CHOICE, b=BOX, c=spaces.MultiDiscrete([2, 3]))}
SCHEDULE = [[0, 0.5], [100, 0.0]]


def learner(kind, actions=None, objective=None, lstm=False, overrides=None, **settings):
    actions = actions or {"default_policy": CHOICE}
    config = PPOConfig().training(lr=0.01, **settings)
    config.learners(learner_class=kind, learner_config_dict={"objective": objective} if objective else {})
    config.multi_agent(policies=set(actions), policy_mapping_fn=lambda agent, *_, **__: agent)
    model = {"fcnet_hiddens": [8], "use_lstm": lstm, "lstm_cell_size": 4}
    config.rl_module(model_config=model, algorithm_config_overrides_per_module=overrides or {})
    torch.manual_seed(0)
    return config.build_learner(spaces={name: (SEEN, action) for name, action in actions.items()})


def sample(module, size, masked):
    batch = {"obs": torch.randn(*size, 3)}
    if len(size) == 2:
        batch["state_in"] = tree.map_structure(
            lambda state: torch.randn(size[0], *state.shape), module.get_initial_state()
        )
    with torch.no_grad():
        inputs = module.forward_train(batch)["action_dist_inputs"]
    batch["action_dist_inputs"] = inputs + 0.4 * torch.randn_like(inputs)
    acted = module.get_exploration_action_dist_cls().from_logits(batch["action_dist_inputs"])
    batch["actions"] = acted.sample()
    batch |= {"action_logp": acted.logp(batch["actions"]), "advantages": torch.randn(size)}
    return (
        batch
        | {"value_targets": 3 * torch.randn(size)}
        | ({"loss_mask": torch.rand(size) < 0.7} if masked else {})
    )


def train(made, masked=True, lstm=False):
    """The gradients and the logs of three updates, on batches of different sizes."""
    torch.manual_seed(1)
    gradients, logs = [], []
    for index, rows in enumerate((13, 5, 9)):
        size = (rows, 4) if lstm else (rows,)
        batch = {name: sample(made.module[name], size, masked) for name in sorted(made.module.keys())}
        losses = made.compute_losses(fwd_out=made.module.forward_train(batch), batch=batch)
        found = {key: each for key, each in made.compute_gradients(losses).items() if each is not None}
        gradients.append([each.clone() for each in found.values()])
        made.apply_gradients(found)
        made.after_gradient_based_update(timesteps={"num_env_steps_sampled_lifetime": 30 * (index + 1)})
        logs.append(made.metrics.peek())
    return gradients, logs


def assert_as_rllib(objective=None, masked=True, theirs=None, **settings):
    lstm = settings.get("lstm", False)
    found, ours = train(learner(PPOLearner, objective=objective, **settings), masked, lstm)
    wanted, logs = train(learner(PPOTorchLearner, **settings | (theirs or {})), masked, lstm)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-6)
    for name in settings.get("actions", ["default_policy"]):
        for key in logs[-1][name].keys() - {"vf_explained_var"}:
            assert float(ours[-1][name][key]) == pytest.approx(float(logs[-1][name][key]), rel=1e-4, abs=1e-6)
    return ours[-1]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"masked": False, "use_kl_loss": False, "vf_clip_param": math.inf},
        {"clip_param": 0.1, "vf_clip_param": 2.0, "vf_loss_coeff": 0.3, "entropy_coeff": 0.05},
        {"entropy_coeff": SCHEDULE, "kl_coeff": 1.0, "kl_target": 10.0},
        {"use_critic": False, "kl_coeff": 0.0},
        {"lstm": True},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_by_default_the_gradients_and_the_logs_are_rllibs(settings):
    log = assert_as_rllib(**settings)
    assert 0 < log["default_policy"]["clip_fraction"] < 1


def test_each_module_has_its_own_actions_settings_and_coefficient():
    overrides = {"dict": PPOConfig.overrides(kl_target=100.0, clip_param=0.05, entropy_coeff=SCHEDULE)}
    log = assert_as_rllib(actions=ACTIONS, overrides=overrides)
    assert log["dict"]["curr_kl_coeff"] < 0.2 < log["discrete"]["curr_kl_coeff"]


def test_a_surrogate_of_your_own_keeps_the_configs_other_terms():
    def unclipped(step):
        return o.Surrogate(step.ratio * step.advantage, metrics={"mine": o.Mean(step.ratio > 0)})

    def objective(config):
        return o.Objective(None, terms=[o.PolicyTerm(unclipped)])

    log = assert_as_rllib(objective, theirs={"clip_param": 1e9}, entropy_coeff=SCHEDULE, vf_clip_param=2.0)
    assert log["default_policy"]["mine"] == 1


@pytest.mark.parametrize("adapt", [None, o.Band(0.01)])
def test_terms_of_your_own_take_the_place_of_the_configs(adapt):
    def objective(config):
        loss = o.ppo(None, None, clip=0.3, entropy_coef=0.5, kl=o.KL(0.2, estimator="exact", adapt=adapt))
        loss.terms["critic"] = o.ValueTerm(None, coef=0.4, max_loss=10.0)
        return loss

    assert_as_rllib(objective, theirs={"vf_loss_coeff": 0.4}, entropy_coeff=SCHEDULE)


def test_a_setting_that_changes_during_training_takes_effect():
    ours, theirs = learner(PPOLearner), learner(PPOTorchLearner)
    for made in (ours, theirs):
        train(made)
        made.config.training(clip_param=0.01, use_kl_loss=False)
    torch.testing.assert_close(train(ours)[0], train(theirs)[0], rtol=1e-4, atol=2e-6)


def test_rllibs_own_update_runs_it_in_minibatches():
    weights = []
    for kind in (PPOLearner, PPOTorchLearner):
        made = learner(kind)
        batch = SampleBatch(sample(made.module["default_policy"], (12,), masked=True))
        np.random.seed(0)
        made.update(
            batch=MultiAgentBatch({"default_policy": batch}, 12), minibatch_size=5, num_epochs=2, timesteps={}
        )
        weights.append(list(made.module["default_policy"].parameters()))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("message", "objective", "settings"),
    [
        ("must be a function of the config", o.ppo(None, None), {}),
        ("layout must be Steps", lambda _: o.grpo(None), {}),
        ("loss_mask would be lost", lambda _: o.ppo(None, None, layout=o.Steps(mask=None)), {}),
        ("clip_param=0.1 would be lost", lambda _: o.ppo(None, None), {"clip_param": 0.1}),
        ("kl_coeff=0.2 would be lost", lambda _: o.ppo(None, None, kl=o.KL(0.5)), {}),
        ("entropy_coeff=0.2", lambda _: o.ppo(None, None, entropy_coef=0.1), {"entropy_coeff": 0.2}),
        ("vf_clip_param=5", lambda _: o.Objective(None, terms=[o.ValueTerm(None)]), {"vf_clip_param": 5.0}),
    ],
)
def test_what_would_be_lost_is_refused_when_the_learner_is_built(message, objective, settings):
    with pytest.raises(ValueError, match=message):
        learner(PPOLearner, objective=objective, **settings)
