"""Loading and saving the language model, and the parts that depend on it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from objectives._utils.extras import require
from objectives.lm import TokenSampler, TokenScorer
from objectives.recipes.grpo.config import GRPOConfig
from objectives.recipes.grpo.weights import Source, TrainedWeights
from objectives.recipes.run import RunError
from objectives.recipes.run.compiler import can_compile
from objectives.recipes.run.errors import first_line, note
from objectives.recipes.run.files import reporting_write_errors
from objectives_envs.text import Example, TextEnv
from objectives_envs.text.rewards import Rewards


@contextlib.contextmanager
def _loading(flag: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, the file formats and the architectures each raise their own
        raise RunError(f"cannot load {flag} {name}: {first_line(error)}") from error


class LanguageModel:
    """The model that ``--model`` names, with its tokenizer.

    Attributes:
        weights: What training changes in `network`, for a checkpoint.
        has_adapter: Whether that is an adapter, on frozen weights.
    """

    def __init__(self, config: GRPOConfig, device: torch.device) -> None:
        with _loading("--model", config.model):
            source = Source(config.model)
            self.network = source.trainable(config.lora_rank, source.frozen_dtype(config.dtype, device))
            self.tokenizer = source.tokenizer()
            if config.activation_checkpointing:
                # Transformers renamed the method within version 5.
                renamed = getattr(self.network, "activation_checkpointing_enable", None)
                (renamed or self.network.gradient_checkpointing_enable)()
        self.has_adapter = source.adapter is not None or config.lora_rank is not None
        self.weights = TrainedWeights(self.network)
        self._saved_dtype = source.stored_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        self.config, self.device = config, device
        self.scorer = TokenScorer(self.network.to(device), temperature=config.temperature)
        self._sampling_scorer = self.scorer
        self._sampling_stance: Callable[[], Any] = contextlib.nullcontext
        ends = self.network.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        self._end_tokens = [token for token in dict.fromkeys(ends) if token is not None]

    def frozen_scorer(self, flag: str, name: str) -> TokenScorer:
        """Load another model, which must read this one's tokens, to score with."""
        with _loading(flag, name):
            source = Source(name)
            if source.tokenizer().get_vocab() != self.tokenizer.get_vocab():
                raise ValueError("its vocabulary is not that of --model. Use two models of one family.")
            network = source.frozen(source.frozen_dtype(self.config.dtype, self.device))
        return TokenScorer(network.to(self.device), temperature=self.config.temperature)

    def autocast(self) -> torch.autocast:
        """The precision in which to run the model."""
        return torch.autocast(self.device.type, dtype=torch.bfloat16, enabled=self.config.bf16)

    def sampler(self, **options: Any) -> TokenSampler:
        """A policy for a collector. `options` are `TokenSampler`'s."""
        length = self.config.answer_tokens
        return TokenSampler(
            self._sampling_scorer, max_new_tokens=length, end_tokens=self._end_tokens, **options
        )

    def answer(self, sampler: TokenSampler, prompts: TensorDictBase) -> TensorDictBase:
        """Run one of this model's samplers."""
        with self.autocast(), self._sampling_stance():
            return sampler(prompts)

    def compile(self) -> None:
        """Compile the model's repeated blocks, which share their graphs, for all passes but sampling."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        blocks = [m for m in self.network.modules() if isinstance(m, GradientCheckpointingLayer)]
        if not blocks:
            note("--compile finds no repeated blocks in the model, so the update runs in eager mode.")
        elif can_compile(self.device):
            # A block that reads a cache needs graphs of its own, so only eager passes use one.
            self._sampling_scorer = TokenScorer(self.network, temperature=self.config.temperature)
            self._sampling_stance = functools.partial(torch.compiler.set_stance, "force_eager")
            self.scorer.share_prompts = False
            for block in blocks:  # not block.compile(), which gives up under activation checkpointing
                block.forward = torch.compile(block.forward, dynamic=True)

    def env(self, examples: Sequence[Example], reward: Rewards, **options: Any) -> TextEnv:
        """An environment whose prompts leave this model room to answer. `options` are `TextEnv`'s."""
        length, limit = self.config.answer_tokens, self.config.max_prompt_tokens
        context = getattr(self.network.config.get_text_config(), "max_position_embeddings", None)
        if context is not None and context <= length:
            raise RunError(f"--max-new-tokens ({length}) leaves no room in the model's {context} positions.")
        env = TextEnv(
            examples,
            self.tokenizer,
            reward=reward,
            max_new_tokens=length,
            max_prompt_tokens=limit if context is None else min(limit, context - length),
            end_tokens=self._end_tokens,
            device=self.device,
            **options,
        )
        env.trainer_state.max_steps = self.config.steps
        return env

    def round_as_saved(self) -> None:
        """Drop the precision that `save` drops, so that an evaluation measures the model in the files."""
        self._cast(self._saved_dtype)
        self._cast(torch.float32)

    def save(self, folder: Path) -> None:
        """Write a folder that ``from_pretrained`` and ``--model`` read."""
        with reporting_write_errors(folder):
            try:
                self._cast(self._saved_dtype)
                self._save_network(folder)
            except require("safetensors", "lm").SafetensorError as error:
                raise OSError(first_line(error)) from error
            finally:
                self._cast(torch.float32)
            self.tokenizer.save_pretrained(folder)

    def _save_network(self, folder: Path) -> None:
        if self.has_adapter:
            return self.network.save_pretrained(folder)
        # Transformers 5.0 refuses to save settings that it loads, such as a temperature without do_sample.
        settings = self.network.generation_config
        self.network.generation_config = type(settings)()
        try:
            self.network.save_pretrained(folder)
        finally:
            self.network.generation_config = settings
        settings.to_json_file(folder / "generation_config.json")

    def _cast(self, dtype: torch.dtype) -> None:
        # An adapter is small, and stays in float32. So do buffers, such as rotary frequencies.
        for weight in () if self.has_adapter else self.network.parameters():
            weight.data = weight.data.to(dtype)
