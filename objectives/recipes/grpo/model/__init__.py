"""The language model that a run trains, and the parts that depend on it."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from objectives import Rescore, Tokens
from objectives.lm import TokenSampler, TokenScorer
from objectives.recipes.grpo.config import GRPOConfig
from objectives.recipes.grpo.model.loading import Pretrained
from objectives.recipes.grpo.model.saving import save_model
from objectives.recipes.grpo.model.state import Fingerprints, TrainedWeights
from objectives.recipes.run import RunError
from objectives.recipes.run.compiler import can_compile
from objectives.recipes.run.errors import first_line, note
from objectives_envs.text import Example, TextEnv
from objectives_envs.text.prompts import end_tokens_of
from objectives_envs.text.rewards import Rewards


class LanguageModel:
    """The model that ``--model`` names, loaded for training, with its tokenizer.

    Attributes:
        network: The Hugging Face model, inside PEFT's wrapper if an adapter is trained.
        scorer: A `TokenScorer` of `network`. It is the actor of the loss.
        weights: The trained weights. Pass them to `Run.start`, so that checkpoints hold them.
        fingerprints: Hashes of the weights that a checkpoint leaves out. Pass them to `Run.start` too, so
            that a run is not resumed on other weights.
        micro_batch_tokens: ``--micro-batch-tokens``, or its default for this model and device.
    """

    def __init__(self, config: GRPOConfig, device: torch.device) -> None:
        self.config, self.device = config, device
        with _loading("--model", config.model):
            pretrained = Pretrained(config.model, config.dtype, device)
            self.network, self.tokenizer = pretrained.trainable(config.lora_rank), pretrained.tokenizer()
            if config.activation_checkpointing:
                # Transformers renamed the method within version 5.
                renamed = getattr(self.network, "activation_checkpointing_enable", None)
                (renamed or self.network.gradient_checkpointing_enable)()
        self._has_adapter = pretrained.adapter is not None or config.lora_rank is not None
        self.weights, self.fingerprints = TrainedWeights(self.network), Fingerprints()
        for part, found in pretrained.fingerprints.items():
            # A checkpoint replaces the trained weights, so their first values matter only to a KL penalty.
            needed = bool(config.kl_coef) or (self._has_adapter and part == "base")
            self.fingerprints.add("--model", config.model, {part: found}, needed=needed)

        self.scorer = TokenScorer(self.network.to(device), temperature=config.temperature)
        self._sampling_scorer = self.scorer
        self._while_sampling: Callable[[], Any] = contextlib.nullcontext
        # With an adapter, activations are most of the memory, and a CPU gains little from large passes.
        small_passes = self._has_adapter and device.type == "cpu"
        self.micro_batch_tokens = config.micro_batch_tokens or (256 if small_passes else 4096)

        listed = self.network.generation_config.eos_token_id
        listed = [listed] if isinstance(listed, int) else listed or []
        self._end_tokens = list(dict.fromkeys([*listed, *end_tokens_of(self.tokenizer)]))
        if self._end_tokens != listed:  # so that the saved model stops where it was trained to
            self.network.generation_config.eos_token_id = self._end_tokens

    def load_reference(self, layout: Tokens) -> Callable[[TensorDictBase], TensorDictBase]:
        """Return a function that writes the starting model's log-probs into a batch, as `ref_log_prob`.

        Call this before `Run.start`, which may load a checkpoint into the model.
        """
        scorer = self.scorer if self._has_adapter else self._load_frozen("--model", self.config.model)
        rescore = Rescore(scorer, layout=layout, into=layout.ref_log_prob)
        # An adapter's first weights stand in for its live ones. Those of a new adapter switch it off.
        first = {name: w.detach().clone() for name, w in rescore.named_parameters() if w.requires_grad}
        return functools.partial(torch.func.functional_call, rescore, first)

    def load_teacher(self, name: str) -> TokenScorer:
        """Load another model to score with. It must have the same vocabulary as this one."""
        return self._load_frozen("--teacher", name)

    def autocast(self) -> torch.autocast:
        """Return the context in which to run the model. It does nothing without ``--bf16``."""
        return torch.autocast(self.device.type, dtype=torch.bfloat16, enabled=self.config.bf16)

    def sample(self, prompts: TensorDictBase, **options: Any) -> TensorDictBase:
        """Answer a batch of prompts from `make_env`. The `options` go to `TokenSampler`."""
        options = {"max_new_tokens": self.config.answer_tokens, "end_tokens": self._end_tokens, **options}
        with self.autocast(), self._while_sampling():
            return TokenSampler(self._sampling_scorer, **options)(prompts)

    def make_env(self, examples: Sequence[Example], reward: Rewards, **options: Any) -> TextEnv:
        """Build an environment whose prompts leave the model room to answer. `options` go to `TextEnv`."""
        config = self.config
        length, limit = config.answer_tokens, config.max_prompt_tokens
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
            chat_template_kwargs=json.loads(str(config.chat_template_kwargs or {})),
            template_columns=config.template_columns,
            device=self.device,
            **options,
        )
        env.trainer_state.max_steps = config.steps
        return env

    def compile(self) -> float:
        """Compile the model's repeated blocks for all passes but sampling, and return the seconds taken."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        start = time.perf_counter()
        blocks = [m for m in self.network.modules() if isinstance(m, GradientCheckpointingLayer)]
        if not blocks:
            note("--compile finds no repeated blocks in the model, so the update runs in eager mode.")
        elif can_compile(self.device):
            # A block that reads a cache needs graphs of its own, so only eager passes use one.
            self._sampling_scorer = TokenScorer(self.network, temperature=self.config.temperature)
            self._while_sampling = functools.partial(torch.compiler.set_stance, "force_eager")
            self.scorer.share_prompts = False
            for block in blocks:  # not block.compile(), which gives up under activation checkpointing
                block.forward = torch.compile(block.forward, dynamic=True)
            ids = torch.arange(7, device=self.device).repeat(3, 1)
            batch = TensorDict(tokens=ids, attention_mask=ids >= 0, token_mask=ids >= 4, batch_size=[3])
            with self.autocast():
                self.scorer(batch)["log_prob"].sum().backward()
            self.network.zero_grad()
        return round(time.perf_counter() - start, 3)

    def round_to_saved_dtype(self) -> None:
        """Round the weights as `save` does under ``--dtype bfloat16``, to evaluate what it saves."""
        with self._in_saved_dtype():
            pass

    def save(self, folder: Path) -> None:
        """Write a folder for ``from_pretrained`` or ``--model``. A failure leaves the old folder whole."""
        with self._in_saved_dtype():
            save_model(self.network, self.tokenizer, folder)

    @contextlib.contextmanager
    def _in_saved_dtype(self) -> Iterator[None]:
        # An adapter is small, and stays in float32. So do buffers, such as rotary frequencies.
        rounds = self.config.dtype == "bfloat16" and not self._has_adapter
        weights = list(self.network.parameters()) if rounds else []
        try:
            for weight in weights:
                weight.data = weight.data.bfloat16()
            yield
        finally:
            for weight in weights:
                weight.data = weight.data.float()

    def _load_frozen(self, option: str, name: str) -> TokenScorer:
        with _loading(option, name):
            pretrained = Pretrained(name, self.config.dtype, self.device)
            if pretrained.tokenizer().get_vocab() != self.tokenizer.get_vocab():
                raise ValueError("its vocabulary is not that of --model. Use two models of one family.")
            network = pretrained.frozen()
        self.fingerprints.add(option, name, pretrained.fingerprints, needed=True)
        return TokenScorer(network.to(self.device), temperature=self.config.temperature)


@contextlib.contextmanager
def _loading(option: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, the file formats and the architectures each raise their own
        raise RunError(f"cannot load {option} {name}: {first_line(error)}") from error
