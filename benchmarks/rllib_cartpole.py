"""Trains CartPole in RLlib with our learner, until the mean return of the last 20 episodes is 450."""

import argparse
import os
import sys

import ray
from ray.rllib.algorithms.ppo import PPOConfig

from objectives import Objective, PolicyInputs, PolicyTerm, Surrogate
from objectives.compat.rllib import PPOLearner

GOAL, MOST_STEPS = 450, 100_000


def quadratic(step: PolicyInputs) -> Surrogate:
    """A surrogate that RLlib lacks: a quadratic penalty on the ratio, in place of the clip."""
    return Surrogate(step.ratio * step.advantage - step.advantage.abs() * (step.ratio - 1) ** 2 / 0.4)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learners", type=int, default=0, help="0 trains in this process")
    parser.add_argument("--own-surrogate", action="store_true")
    options = parser.parse_args()

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init(num_cpus=options.learners + 1, include_dashboard=False)
    own = {"objective": lambda config: Objective(None, terms=[PolicyTerm(quadratic)])}
    ranks = max(options.learners, 1)
    config = PPOConfig().environment("CartPole-v1").debugging(seed=0)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=8)
    config.reporting(metrics_num_episodes_for_smoothing=20)
    config.rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
    config.training(lr=2e-3, gamma=0.98, lambda_=0.9, vf_clip_param=1000.0, num_epochs=6)
    config.training(train_batch_size_per_learner=2048 // ranks, minibatch_size=256 // ranks)
    config.learners(learner_class=PPOLearner, num_learners=options.learners)
    config.learners(learner_config_dict=own if options.own_surrogate else {})

    algorithm, steps, reached = config.build_algo(), 0, 0.0
    while reached < GOAL and steps < MOST_STEPS:
        result = algorithm.train()
        steps = result["num_env_steps_sampled_lifetime"]
        reached = result["env_runners"].get("episode_return_mean", 0.0)
        clipped = result["learners"]["default_policy"]["clip_fraction"]
        print(f"{steps:7.0f} steps: return {reached:5.1f}, clip_fraction {clipped:.3f}", flush=True)
    algorithm.stop()
    return int(reached < GOAL)


if __name__ == "__main__":
    sys.exit(main())
