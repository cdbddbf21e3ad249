"""The options of ``objectives train grpo``."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal

from objectives.recipes.run import RunConfig, RunError
from objectives.recipes.run.config import Json, flag

RewardName = str | Callable[..., Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRPOConfig(RunConfig):
    """Train a language model with GRPO or a related method. Under torchrun, processes share the prompts.

    Examples:
        >>> config = GRPOConfig(steps=10, prompts_per_step=2, group_size=4, lora_rank=8)
        >>> config.frames, config.lr
        (80, 0.0001)
    """

    recipe: ClassVar[str] = "grpo"
    fixed: ClassVar[tuple[str, ...]] = (
        *("seed", "model", "teacher", "lora_rank", "prompt_column", "answer_column"),
        *("eval_prompts", "prompts_per_step", "group_size", "collector"),
        *("chat_template_kwargs", "template_columns"),
    )

    checkpoint_seconds: float = 600.0
    """The time between checkpoints. 0 saves after every step."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A causal language model or a PEFT adapter: its name on the Hugging Face Hub, or its folder."""
    lora_rank: int | None = None
    """Train and save only a LoRA adapter of this rank, on every linear layer but the head."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The dtype of frozen weights and of model/. auto saves float32, and off a CPU keeps frozen bfloat16."""
    data: Path | None = None
    """Prompts and answers: JSON Lines, JSON, CSV, TSV, Excel, Parquet or a dataset. By default, sums."""
    encoding: str | None = None
    """The code page of a data file that is not Unicode, such as windows-1251."""
    prompt_column: str | None = None
    """The column of the prompts. By default prompt, question, problem or messages."""
    answer_column: str | None = None
    """The column of the answers. By default answer, reward_model.ground_truth, ground_truth or solution."""
    prefill: bool = False
    """Where a chat ends in an assistant's message, let the model continue that message."""
    chat_template_kwargs: Json | None = None
    """Arguments for the chat template, as a JSON object such as {"enable_thinking": false}."""
    template_columns: bool = True
    """Pass each row's columns tools and chat_template_kwargs to the chat template."""
    eval_data: Path | None = None
    """Prompts to evaluate on. By default, some of --data are kept out of training."""
    eval_encoding: str | None = None
    """The encoding of --eval-data, if it is not that of --data."""
    eval_prompts: int = 128
    """The most prompts to evaluate on."""
    reward: tuple[str, ...] | str | None = None
    """One or more of: exact (the default), math, module:function, file.py:function. Also TRL's and verl's."""
    reward_weights: tuple[float, ...] | None = None
    """The weight of each reward in their sum. By default all 1."""

    steps: int = 20
    """How many batches to sample and train on."""
    prompts_per_step: int = 4
    """The number of prompts in each batch."""
    group_size: int = 8
    """The number of answers to each prompt."""
    max_prompt_tokens: int = 512
    """The most tokens in a prompt. A longer prompt is an error."""
    max_new_tokens: int | None = None
    """The longest answer. By default 12 for the built-in sums, and 128 for --data."""
    temperature: float = 1.0
    """The temperature for sampling and scoring. Evaluation always takes the likeliest tokens."""

    objective: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] = "grpo"
    """The loss, with the defaults of the preset of that name."""
    lr: float | None = None
    """Adam's learning rate. By default 2e-5, and 1e-4 with --lora-rank or an adapter's folder."""
    max_grad_norm: float | None = 1.0
    """The bound on the gradient's norm."""
    epochs: int = 1
    """The number of passes over each batch."""
    minibatches: int = 1
    """The number of optimiser steps in each pass."""
    mask_overlong: bool = False
    """Do not train on answers that were cut off. They still count in their group's baseline."""
    refill: bool = False
    """Replace groups whose rewards are all equal with groups of further prompts, as DAPO does."""
    refill_tries: int = 3
    """The most extra batches that a step samples for --refill."""
    overlong_buffer: int | None = None
    """Lower the reward linearly, by up to 1, over this many tokens before --max-new-tokens."""
    teacher: str | None = None
    """Distil this model on the student's own answers. Rewards are then only measured."""

    kl_coef: float = 0.0
    """The weight of a KL penalty against the starting model. At 0 no reference model is loaded."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Where the penalty goes. In the reward, advantages are REINFORCE++'s with a group baseline."""
    kl_estimator: Literal["k1", "k2", "k3", "abs"] = "k3"
    """How the KL is estimated from the sampled tokens."""
    kl_input_clamp: float | None = 20.0
    """The bound on the log-ratio that enters the estimator."""
    kl_output_clamp: float | None = 10.0
    """The bound on each token's estimate."""
    kl_target: float | None = None
    """Adapt the penalty's weight to keep the KL per token near this."""

    collector: Literal["sync", "async"] = "sync"
    """async samples the next batch, with a copy of the model, while this one is trained on."""
    sampler_device: str | None = None
    """The device on which the async collector samples. By default --device."""
    max_correction: float = 2.0
    """The bound on the weight that corrects a token for the gap between sampler and trainer."""
    max_log_prob_error: float | None = None
    """Drop answers whose mean exp|sampler's - trainer's log-prob| is over this. Under async, 2 by default."""

    micro_batch_tokens: int | None = None
    """The most tokens in a backward pass: 4096, or 256 for an adapter on a CPU. The update is the same."""
    activation_checkpointing: bool = False
    """Save memory by running each layer again in the backward pass."""
    bf16: bool = False
    """Run the model under bfloat16 autocast. Weights and log-probs stay float32."""
    compile: bool = False
    """Compile the model's repeated blocks for the training pass."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr is None:
            is_adapter = os.path.isfile(os.path.expanduser(f"{self.model}/adapter_config.json"))
            object.__setattr__(self, "lr", 2e-5 if self.lora_rank is None and not is_adapter else 1e-4)
        names = self.reward_names
        object.__setattr__(self, "reward", names[0] if len(names) == 1 else names or None)
        self.require_positive("steps", "prompts_per_step", "group_size", "eval_prompts", "refill_tries")
        self.require_positive("max_prompt_tokens", "max_new_tokens", "micro_batch_tokens", "temperature")
        self.require_positive("lr", "max_grad_norm", "epochs", "minibatches", "lora_rank")
        self.require_positive("kl_input_clamp", "kl_output_clamp", "kl_target")
        self.require_between("overlong_buffer", low=1, high=self.answer_tokens)
        self.require_between("kl_coef", low=0)
        self.require_between("max_correction", "max_log_prob_error", low=1)
        self.keep_as_json("chat_template_kwargs", example='{"enable_thinking": false}')
        for conflict in self._conflicts():
            raise RunError(conflict)

    def _conflicts(self) -> Iterator[str]:
        weights, count = self.reward_weights, max(len(self.reward_names), 1)
        if weights is not None and len(weights) != count:
            yield f"--reward-weights needs a number for each of {count} rewards, but has {len(weights)}."
        if weights is not None and not all(map(math.isfinite, weights)):
            yield f"--reward-weights must be finite, but is {list(weights)}."
        for name in ("objective", "kl_in", "refill", "overlong_buffer"):
            if self.teacher is not None and getattr(self, name) != getattr(GRPOConfig, name):
                yield f"--teacher trains on no rewards, with a loss of its own. Leave out {flag(name)}."
        if self.group_size < 2 and self.teacher is None:
            yield f"--group-size must be 2 or more, as answers are compared, but is {self.group_size}."
        if not self.kl_coef and (self.kl_target is not None or self.kl_in == "reward"):
            yield "--kl-target and --kl-in reward need a --kl-coef above 0."
        if self.kl_coef and (self.kl_in, self.kl_estimator) == ("loss", "k1"):
            yield "--kl-estimator k1 has a mean gradient of 0 in the loss. Use k3, or --kl-in reward."
        for name in ("eval_data", "prompt_column", "answer_column"):
            if getattr(self, name) is not None and self.data is None:
                yield f"{flag(name)} needs --data."
        if self.sampler_device is not None and self.collector != "async":
            yield "--sampler-device needs --collector async."

    @property
    def reward_names(self) -> tuple[RewardName, ...]:
        """``--reward`` as a tuple of names. From Python, it may hold the functions themselves."""
        names = self.reward if isinstance(self.reward, tuple | list) else (self.reward,)
        return tuple(name for name in names if name is not None and name != "None")

    @property
    def answers_per_step(self) -> int:
        """The number of answers in one step, over all processes."""
        return self.prompts_per_step * self.group_size

    @property
    def frames(self) -> int:
        """The number of answers in the whole run."""
        return self.steps * self.answers_per_step

    @property
    def answer_tokens(self) -> int:
        """``--max-new-tokens``, or its default for the task."""
        return self.max_new_tokens or (12 if self.data is None else 128)

    @property
    def error_threshold(self) -> float | None:
        """``--max-log-prob-error``, or its default for the collector."""
        return self.max_log_prob_error or (2.0 if self.collector == "async" else None)

    def check_sharing(self, world_size: int) -> None:
        """Refuse sizes that leave a process without a prompt, or with minibatches of unequal size."""
        if self.prompts_per_step < world_size:
            raise RunError(f"--prompts-per-step must be at least the number of processes ({world_size}).")
        for rank in range(world_size):
            answers = len(range(rank, self.prompts_per_step, world_size)) * self.group_size
            if answers % self.minibatches:
                raise RunError(
                    f"--minibatches ({self.minibatches}) must divide a process's {answers} answers."
                )

    def to_json(self) -> dict[str, Any]:
        saved = super().to_json()
        for name in ("model", "teacher"):
            if saved[name] and Path(saved[name]).is_dir():
                saved[name] = str(Path(saved[name]).resolve())
        return saved
