"""A TorchRL environment in which an episode is one prompt and one answer."""

import random
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Binary, Composite, Unbounded
from torchrl.envs import EnvBase

from objectives_envs.text.answers import exact_answer
from objectives_envs.text.examples import Example
from objectives_envs.text.prompts import end_tokens_of, tokenize_prompts
from objectives_envs.text.rewards import Panel, Rewards, Sample


class TextEnv(EnvBase):
    """Serves each prompt to a group of rows, and rewards their answers.

    A reset writes `prompt` and `prompt_mask`, padded on the left, and `group_id` and `example_id`. The action
    is `tokens`, `attention_mask` and `token_mask`, which hold the prompt and the answer together.

    A step writes `reward` and three flags. `rewarded` is false where the reward is NaN; use it as the
    layout's `mask`. `overlong` is true where the answer has no end token. `mask_sample` is `overlong` if you
    ask for that. With several rewards, each one is also under `("rewards", name)`, before weighting.

    Args:
        examples: The prompts and their answers. They come in a new random order on each pass.
        tokenizer: A Hugging Face tokenizer. Its chat template is used, if it has one.
        prompts_per_batch: The number of groups, over all ranks.
        group_size: The number of answers to each prompt.
        max_new_tokens: The longest answer.
        max_prompt_tokens: The longest prompt. A longer one is an error.
        reward: Judges each answer: a `Reward`, a function written for TRL or verl, or a list of them.
        reward_weights: Their weights in the sum. By default all 1.
        end_tokens: The ids that end an answer. By default these are the tokenizer's end-of-sequence token,
            the chat template's end-of-turn token, and any at which the policy's `ended` says it stopped.
        chat_template_kwargs: Arguments for the chat template, such as `enable_thinking`.
        template_columns: Whether an example's columns `tools` and `chat_template_kwargs` go to the template
            too. An example's own argument overrides one of the same name in `chat_template_kwargs`.
        mask_overlong: Whether to set `mask_sample` on answers that were cut off, as DAPO does.
        seed: Fixes the order. None keeps the order of `examples`.
        rank: With `world_size`, selects this process's share of each batch's prompts.

    Attributes:
        end_tokens: The ids that end an answer. Give them to the sampler, so that it stops there.
        trainer_state: What a reward written for TRL gets under that name. Set its `global_step` as you train.

    Examples:
        >>> from transformers import ByT5Tokenizer
        >>> examples = [Example("1 + 1?", "2")]
        >>> env = TextEnv(examples, ByT5Tokenizer(), prompts_per_batch=1, group_size=4, max_new_tokens=8)
        >>> env.reset()["group_id"].tolist()
        [0, 0, 0, 0]
    """

    batch_locked = True

    def __init__(
        self,
        examples: Sequence[Example],
        tokenizer: Any,
        *,
        prompts_per_batch: int,
        group_size: int,
        max_new_tokens: int,
        max_prompt_tokens: int | None = None,
        reward: Rewards = exact_answer,
        reward_weights: Sequence[float] | None = None,
        end_tokens: Sequence[int] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        template_columns: bool = True,
        mask_overlong: bool = False,
        seed: int | None = 0,
        rank: int = 0,
        world_size: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        if min(len(examples), group_size, max_new_tokens) < 1 or prompts_per_batch < world_size:
            raise ValueError(
                f"Got {len(examples)} examples, {group_size=}, {max_new_tokens=} and {prompts_per_batch=}. "
                "Each must be 1 or more, the last for each rank."
            )
        self._groups = range(rank, prompts_per_batch, world_size)
        super().__init__(device=device, batch_size=[len(self._groups) * group_size])
        self.examples, self.tokenizer, self.group_size = examples, tokenizer, group_size
        self._panel, self._mask_overlong = Panel(reward, reward_weights, examples), mask_overlong
        self._reported = list(self._panel.judges) if len(self._panel.judges) > 1 else []
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=0)
        # Other special tokens, such as <think>, are part of what the model says.
        self._silent = {getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk")}
        self.end_tokens = end_tokens_of(tokenizer) if end_tokens is None else list(end_tokens)
        self._asks_policy = end_tokens is None
        self._prompts = tokenize_prompts(
            examples, tokenizer, max_prompt_tokens, chat_template_kwargs or {}, template_columns
        )
        self._width = max(map(len, self._prompts))
        self._prompts_per_batch = prompts_per_batch
        self._set_seed(seed)
        self._make_specs(max_new_tokens)

    def completions(self, batch: TensorDictBase) -> list[str]:
        """Return each row's answer as text, without its end token."""
        return self._answers(batch)[1]

    def pop_logged_metrics(self) -> dict[str, list[float]]:
        """Return the values that the rewards have passed to TRL's `log_metric` since the last call."""
        logged = dict(self._panel.logged)
        self._panel.logged.clear()
        return logged

    def state_dict(self, **_: Any) -> dict[str, Any]:
        """Return the place in the stream of prompts."""
        return {"seed": self._seed, "batches_done": self._batches_done}

    def load_state_dict(self, state: Mapping[str, Any], **_: Any) -> None:
        """Go to a saved place. The next reset gives the prompts that stood there."""
        if state:  # A collector saves nothing of a plain environment, and loads that.
            self._set_seed(state["seed"])
            self._batches_done = state["batches_done"]

    def _set_seed(self, seed: int | None) -> None:
        self._seed, self._batches_done = seed, 0
        self._ordered_pass, self._order = -1, list[int]()

    def _make_specs(self, max_new_tokens: int) -> None:
        def ids(*shape: int) -> Unbounded:
            return Unbounded((*self.batch_size, *shape), dtype=torch.long)

        def flags(width: int) -> Binary:
            return Binary(shape=(*self.batch_size, width), dtype=torch.bool)

        prompt, text = self._width, self._width + max_new_tokens
        observation = {
            "prompt": ids(prompt),
            "prompt_mask": flags(prompt),
            "group_id": ids(),
            "example_id": ids(),
        }
        verdict: dict[Any, Any] = {name: flags(1) for name in ("rewarded", "overlong", "mask_sample")}
        verdict |= {("rewards", name): Unbounded((*self.batch_size, 1)) for name in self._reported}
        action = {"tokens": ids(text), "attention_mask": flags(text), "token_mask": flags(text)}
        self.observation_spec = Composite({**observation, **verdict}, shape=self.batch_size)
        self.action_spec = Composite(action, shape=self.batch_size)
        self.reward_spec = Unbounded((*self.batch_size, 1))

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        # Only a step moves on, so a collector's extra resets skip no prompts.
        positions = [self._batches_done * self._prompts_per_batch + group for group in self._groups]
        example_ids = [self._example_at(position) for position in positions]
        groups = self.observation_spec.zero()[: len(positions)]
        for row, example_id in enumerate(example_ids):
            prompt = self._prompts[example_id]
            groups["prompt"][row, -len(prompt) :] = torch.tensor(prompt)
            groups["prompt_mask"][row, -len(prompt) :] = True
        groups.update({"group_id": torch.tensor(positions), "example_id": torch.tensor(example_ids)})
        return groups.repeat_interleave(self.group_size, dim=0)

    def _example_at(self, position: int) -> int:
        this_pass, offset = divmod(position, len(self.examples))
        if self._seed is None:
            return offset
        if this_pass != self._ordered_pass:
            self._ordered_pass, self._order = this_pass, list(range(len(self.examples)))
            random.Random(f"{self._seed} {this_pass}").shuffle(self._order)
        return self._order[offset]

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        answers, texts, ended = self._answers(tensordict)
        examples = [self.examples[index] for index in tensordict["example_id"].tolist()]
        totals, parts = self._panel(list(map(Sample, examples, texts, answers)), self.trainer_state)
        reward = torch.tensor(totals)[:, None]
        overlong = ~torch.tensor(ended)[:, None]
        outcome: dict[Any, torch.Tensor] = {
            "reward": reward,
            "rewarded": ~reward.isnan(),
            "overlong": overlong,
            "mask_sample": overlong & self._mask_overlong,
            "done": torch.ones_like(overlong),
            "terminated": torch.ones_like(overlong),
            **{("rewards", name): torch.tensor(parts[name])[:, None] for name in self._reported},
        }
        self._batches_done += 1
        observation = tensordict.select("prompt", "prompt_mask", "group_id", "example_id")
        return TensorDict({**observation, **outcome}, self.batch_size, device=self.device)

    def _answers(self, batch: TensorDictBase) -> tuple[list[list[int]], list[str], list[bool]]:
        """Return each answer up to and with its first end token, its text, and whether it ended by itself."""
        tokens, chosen = (batch[key].flatten(0, -2).cpu() for key in ("tokens", "token_mask"))
        answers = [row[mask].tolist() for row, mask in zip(tokens, chosen, strict=True)]
        ends, stopped = (
            set(self.end_tokens),
            batch.get("stopped", torch.zeros(len(tokens))).flatten().tolist(),
        )
        if self._asks_policy and "ended" in batch:  # A model may have more end tokens than its tokenizer.
            rows = zip(answers, batch["ended"].flatten().tolist(), stopped, strict=True)
            ends.update(answer[-1] for answer, ended, by_string in rows if ended and not by_string)
        places = [next((n for n, token in enumerate(a) if token in ends), len(a)) for a in answers]
        pairs = list(zip(answers, places, strict=True))
        texts = [self.tokenizer.decode([t for t in a[:n] if t not in self._silent]) for a, n in pairs]
        ended = [n < len(a) or bool(by_string) for (a, n), by_string in zip(pairs, stopped, strict=True)]
        return [a[: n + 1] for a, n in pairs], texts, ended
