"""Measuring a model by its likeliest answers to prompts that were kept out of training."""

import math
from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from objectives._utils.distributed import Group, list_over, rank, world_size
from objectives.recipes.grpo.config import GRPOConfig
from objectives.recipes.grpo.model import LanguageModel
from objectives.recipes.grpo.task import check_digest, digest, load_reward, load_task, reporting_task_errors
from objectives.recipes.run import RunError, choose_device
from objectives.recipes.run.checkpoint import require_checkpoint
from objectives.recipes.run.files import atomic_write, json_bytes
from objectives_envs.text import Example, exact_answer
from objectives_envs.text.rewards import Rewards

_ROWS_AT_ONCE = 32


class Evaluation:
    """Measures a model by its likeliest answers to `examples`, which the ranks share out among them.

    On the built-in task it measures accuracy, whatever the reward is.
    """

    def __init__(
        self, model: LanguageModel, examples: Sequence[Example], reward: Rewards, process_group: Group = None
    ) -> None:
        self._model, self._examples, self._group = model, examples, process_group
        self._rank, size = rank(process_group), world_size(process_group)
        self._batches = math.ceil(len(examples) / (_ROWS_AT_ONCE * size))
        is_built_in = model.config.data is None
        self._env = model.make_env(
            examples,
            exact_answer if is_built_in else reward,
            reward_weights=None if is_built_in else model.config.reward_weights,
            prompts_per_batch=max(math.ceil(len(examples) / self._batches), size),
            group_size=1,
            seed=None,
            rank=self._rank,
            world_size=size,
        )

    def measure(self, answers_file: Path | None = None) -> float:
        """Return the mean reward of the answers that got one, and write all answers to `answers_file`."""
        found = ChainMap(*list_over(self._answer(), self._group))
        answers = [found[position] for position in range(len(self._examples))]
        if answers_file is not None and self._rank == 0:
            with atomic_write(answers_file) as file:
                file.writelines(map(json_bytes, answers))
        rewards = [answer["reward"] for answer in answers if answer["reward"] is not None]
        return sum(rewards) / len(rewards) if rewards else math.nan

    def _answer(self) -> dict[int, dict[str, Any]]:
        env, answers = self._env, {}
        env.set_seed(None)
        for _ in range(self._batches):
            batch = env.step(self._model.sample(env.reset(), greedy=True))
            for row, completion in zip(batch, env.completions(batch), strict=True):
                example = self._examples[int(row["example_id"])]
                answers[int(row["group_id"])] = {
                    "prompt": example.prompt,
                    "answer": example.answer,
                    "completion": completion,
                    "overlong": bool(row["next", "overlong"]),
                    "reward": float(row["next", "reward"]) if row["next", "rewarded"] else None,
                }
        return answers


@reporting_task_errors()
def evaluate(config: GRPOConfig) -> dict[str, Any]:
    """Measure the model in the last checkpoint of the run folder ``config.out``, as the command does.

    Returns:
        A dictionary whose `eval_return` is the mean reward on the held-out prompts.
    """
    config = config.as_trained()
    assert config.out is not None
    checkpoint = require_checkpoint(config.out)
    task, reward = load_task(config, any_eval_data=True), load_reward(config.reward)
    if config.eval_data is None:
        check_digest(config, checkpoint["per_rank"][0]["rollouts"]["data"], digest(task.train))
    model = LanguageModel(config, choose_device(config.device))
    model.fingerprints.load_state_dict(checkpoint["shared"]["fingerprints"])
    try:
        model.weights.load_state_dict(checkpoint["shared"]["policy"])
    except RuntimeError as error:
        raise RunError(f"the checkpoint in {config.out} does not fit the model {config.model}.") from error
    model.round_to_saved_dtype()
    score = Evaluation(model, task.held_out, reward).measure()
    return {"eval_return": score, "eval_prompts": len(task.held_out), "iteration": checkpoint["iteration"]}
