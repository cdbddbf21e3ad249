"""A whole GRPO step on SmolLM2-135M (sample, reward, backward, Adam): the recipe against TRL's GRPOTrainer.

Groups of 8. Even rows have 48 prompt and 16 new tokens. Uneven ones have prompts of 31 to 250 tokens, and
answers that end by themselves within 256. Both sides have no KL and no activation checkpointing.
"""

import argparse
import math
import sys
import tempfile
from dataclasses import dataclass, replace
from typing import Any

import datasets
import harness
import torch
import transformers
import trl
from random_model import SHAPES, save_random_model
from tensordict import TensorDict

from objectives import GroupAdvantage, Rescore, accumulate
from objectives.recipes.grpo import GRPOConfig, LanguageModel, Rollouts, loop
from objectives.recipes.run import GuardedStep, Run, summarize
from objectives_envs.text import Example


@dataclass(frozen=True)
class Rows:
    prompts: list[str]
    new_tokens: int
    at_once: int | None  # TRL's micro-batch. 8 rows of 512 tokens are as many as ours takes.
    warm_ups: int
    rounds: int
    bar: float


STORY = "Write a long story about {} foxes who live in a forest near the sea."
DAY = "The foxes left the forest at dawn, hunted along the shore, and came home tired. "
QUESTIONS = ["Hi", f"{DAY * 4}Where did they hunt?", f"{DAY * 8}Sum this up.", f"{DAY * 12}Go on."]
ROWS = {
    "even": Rows(
        [STORY.format(count) for count in range(10, 90)], 16, at_once=None, warm_ups=1, rounds=3, bar=2
    ),
    "uneven": Rows(QUESTIONS, 256, at_once=8, warm_ups=0, rounds=2, bar=3),  # a step takes minutes
}


def reward(prompt: object, completion: str, answer: object) -> float:
    return len(completion) / 100


class Ours:
    """The recipe's own parts, stepped as its loop steps them."""

    def __init__(self, config: GRPOConfig, run: Run, rows: Rows) -> None:
        self.model, self.rows = LanguageModel(config, run.device), rows
        self.lengths: list[int] = []
        self.rollouts = Rollouts(self.model, [Example(prompt) for prompt in rows.prompts], reward, run)
        self.layout = loop.build_layout(config)
        self.scorers = loop.build_scorers(config, self.model, self.layout)
        self.advantage = loop.build_advantage(config, None, self.layout, run)
        self.loss = loop.build_loss(config, self.model.scorer, None, self.layout).to(run.device)
        optimizer = torch.optim.Adam(self.loss.parameters(), lr=config.lr, fused=True)
        self.guard = GuardedStep(optimizer, max_grad_norm=config.max_grad_norm)
        if config.compile:
            self.model.compile()

    def step(self, step: int) -> None:
        batch = self.rollouts.collect(step)
        batch["old_log_prob"] = batch["generation_log_prob"]
        with self.model.autocast():
            for score in self.scorers:
                score(batch)
        self.rollouts.metrics(self.advantage(batch), step)
        with self.model.autocast():
            out = accumulate(self.loss, batch, max_tokens=self.model.micro_batch_tokens)
        summarize([{**out, "grad_norm": self.guard.clip(out["total"])}])
        self.guard.step()
        self.guard.check(self.loss, [batch])
        self.lengths += batch["attention_mask"].sum(1).tolist()

    def clipped_gradient(self, sampled: dict[str, Any]) -> torch.Tensor:
        """Our gradient on the answers that TRL sampled, from our own rewards and advantages."""
        prompt, answer, chosen = (
            sampled["prompt_ids"],
            sampled["completion_ids"],
            sampled["completion_mask"].bool(),
        )
        batch = TensorDict(
            tokens=torch.cat([prompt, answer], 1),
            attention_mask=torch.cat([sampled["prompt_mask"].bool(), chosen], 1),
            token_mask=torch.nn.functional.pad(chosen, (prompt.shape[1], 0)),
            group_id=prompt.unique(dim=0, return_inverse=True)[1],
            batch_size=[len(prompt)],
        )
        rewards = [reward(None, text, None) for text in self.rollouts.env.completions(batch)]
        batch["next"] = {"reward": torch.tensor(rewards).to(prompt.device), "rewarded": chosen.any(1)}
        with self.model.autocast():
            Rescore(self.model.scorer, layout=self.layout, max_tokens=4096)(batch)
            batch["generation_log_prob"] = batch["old_log_prob"]
            accumulate(self.loss, GroupAdvantage(eps=1e-4)(batch), max_tokens=4096)  # TRL's epsilon
        torch.nn.utils.clip_grad_norm_(self.loss.parameters(), 1.0)
        gradient = flat_gradient(self.loss)
        self.loss.zero_grad()
        return gradient


class OneDevice(trl.GRPOConfig):
    """With several GPUs in sight, `Trainer` would take all through `nn.DataParallel`, which TRL refuses."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


class Peer(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        self.sampled = super()._generate_and_score_completions(inputs)
        return self.sampled


class Turns(transformers.TrainerCallback):
    """Checks TRL's first gradient against ours, and takes one of our steps after each of its own."""

    def __init__(self, ours: Ours, peer: Peer) -> None:
        self.ours, self.peer = ours, peer
        self.times: dict[str, list[float]] = {"ours": [], "TRL": []}

    def now(self) -> float:
        if self.ours.model.device.type == "cuda":
            torch.cuda.synchronize()
        return harness.now()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = self.now()

    def on_pre_optimizer_step(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step == 0:
            paused = self.now()
            theirs = flat_gradient(self.peer.model)
            self.error = float(
                (self.ours.clipped_gradient(self.peer.sampled) - theirs).norm() / theirs.norm()
            )
            assert self.error < (0.2 if self.ours.model.config.bf16 else 1e-3), (
                f"gradients differ: {self.error}"
            )
            self.start += self.now() - paused

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        handover = self.now()
        self.ours.step(state.global_step)
        if state.global_step > self.ours.rows.warm_ups:
            self.times["TRL"].append(handover - self.start)
            self.times["ours"].append(self.now() - handover)


def flat_gradient(module: torch.nn.Module) -> torch.Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


def build_peer(config: GRPOConfig, rows: Rows, folder: str) -> Peer:
    at_once = rows.at_once or config.answers_per_step
    arguments = OneDevice(
        output_dir=folder,
        max_steps=config.steps,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=config.answers_per_step // at_once,
        num_generations=config.group_size,
        max_completion_length=rows.new_tokens,
        learning_rate=config.lr,
        optim="adamw_torch_fused",
        activation_checkpointing=False,
        bf16=config.bf16,
        use_cpu=config.device == "cpu",
        model_init_kwargs={"dtype": torch.float32},
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )

    def rewards(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        return [reward(None, messages[0]["content"], None) for messages in completions]

    chats = datasets.Dataset.from_list(
        [{"prompt": [{"role": "user", "content": text}]} for text in rows.prompts]
    )
    peer = Peer(config.model, reward_funcs=rewards, args=arguments, train_dataset=chats)
    peer.remove_callback(transformers.PrinterCallback)
    return peer


def compare(name: str, model: str, args: argparse.Namespace) -> bool:
    rows = ROWS[name]
    rows = replace(rows, prompts=rows.prompts * math.ceil(args.prompts / len(rows.prompts)))
    rows = replace(rows, new_tokens=args.new_tokens or rows.new_tokens)
    config = GRPOConfig(
        model=model,
        steps=(args.rounds or rows.rounds) + rows.warm_ups,
        prompts_per_step=args.prompts,
        max_new_tokens=rows.new_tokens,
        lr=1e-6,
        device=str(args.device),
        threads=args.threads,
        bf16=args.bf16,
        compile=args.compile,
    )
    with Run(config) as run, tempfile.TemporaryDirectory() as folder:
        turns = Turns(Ours(config, run, rows), build_peer(config, rows, folder))
        turns.peer.add_callback(turns)
        turns.peer.train()
    found, lengths = harness.ratio(turns.times["TRL"], turns.times["ours"]), turns.ours.lengths
    note = (
        f"{harness.milliseconds(turns.times)}; gradients differ by {turns.error:.0e}; "
        f"rows of {min(lengths)} to {max(lengths)} tokens, {sum(lengths) / len(lengths):.0f} on average"
    )
    work = f"GRPO step, {args.prompts} groups of 8, {name} rows"
    return harness.report(work, "TRL GRPOTrainer", found, rows.bar, note)


def main() -> bool:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--random-model", choices=SHAPES, help="to run offline; 135M has SmolLM2's shape")
    parser.add_argument("--new-tokens", type=int, help="the most in an answer")
    parser.add_argument("--prompts", type=int, default=GRPOConfig.prompts_per_step, help="groups in a step")
    parser.add_argument("--bf16", action="store_true", help="for both sides")
    parser.add_argument("--compile", action="store_true", help="ours only")
    args = harness.options(parser)
    if args.device.index:
        parser.error("TRL trains on the first GPU in sight. Choose it with CUDA_VISIBLE_DEVICES.")
    with tempfile.TemporaryDirectory() as folder:
        texts = [text for rows in ROWS.values() for text in rows.prompts]
        model = save_random_model(folder, texts, args.random_model) if args.random_model else GRPOConfig.model
        met = [compare(name, model, args) for name in args.rows]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
