"""The GRPO recipe, from top to bottom. Copy this file to change it: it imports only public names."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import nn

import objectives
from objectives import (
    KL,
    Band,
    Correction,
    GroupAdvantage,
    LogProbError,
    Objective,
    OverlongPenalty,
    ReinforcePlusPlus,
    Rescore,
    TeacherAdvantage,
    Tokens,
    accumulate,
)
from objectives.recipes.grpo import (
    Evaluation,
    GRPOConfig,
    LanguageModel,
    load_reward,
    load_task,
    open_rollouts,
    reporting_task_errors,
)
from objectives.recipes.run import GuardedStep, Run, replicate, summarize


def train(config: GRPOConfig, *, resume: bool = False) -> dict[str, Any]:
    """Train a language model, or continue the run in ``config.out``, and return the run's summary.

    Examples:
        >>> import tempfile, transformers as hf
        >>> folder = tempfile.mkdtemp()  # a tiny untrained model stands in for one from the Hub
        >>> _ = hf.ByT5Tokenizer().save_pretrained(folder)
        >>> sizes = hf.GPT2Config(vocab_size=384, n_embd=8, n_layer=1, n_head=1, eos_token_id=1)
        >>> hf.GPT2LMHeadModel(sizes).save_pretrained(folder)
        >>> config = GRPOConfig(model=folder, steps=1, eval_prompts=4, out=f"{folder}/run", progress=False)
        >>> train(config)["frames"]
        32
    """
    with Run(config, resume=resume) as run, reporting_task_errors():
        config = cast(GRPOConfig, run.config)
        config.check_sharing(run.world_size)
        task, reward = load_task(config), load_reward(config.reward)
        run.require_same("the held-out data", [(each.prompt, each.answer) for each in task.held_out])
        model = LanguageModel(config, run.device)
        rollouts = run.closing(open_rollouts(model, task.train, reward, run))
        evaluation = Evaluation(model, task.held_out, reward, run.process_group)

        layout, kl = build_layout(config), build_kl(config)
        scorers = build_scorers(config, model, layout)
        advantage = build_advantage(config, kl, layout, run)
        loss = build_loss(config, model.scorer, kl, layout).to(run.device)
        optimizer = torch.optim.Adam(loss.parameters(), lr=cast(float, config.lr), fused=True)
        guard = GuardedStep(optimizer, max_grad_norm=config.max_grad_norm)
        compile_seconds = model.compile() if config.compile else 0.0
        replica = replicate(loss, run.process_group)

        shared: dict[str, Any] = {"fingerprints": model.fingerprints, "policy": model.weights}
        shared |= {"optimizer": optimizer} | ({} if kl is None else {"kl": kl})
        run.start(config.steps, shared=shared, per_rank={"rollouts": rollouts}, x="iteration", y="reward")
        if run.iteration == 0:
            run.summary["eval_return_before"] = evaluation.measure(run.path / "answers_before.jsonl")

        for step in range(run.iteration, config.steps):
            # Collect: sample a group of answers to each prompt, and reward them.
            batch = rollouts.collect(step)

            # Score the answers with the old policy, and turn the rewards into advantages.
            batch["old_log_prob"] = batch["generation_log_prob"]
            with model.autocast():
                for score in scorers:
                    score(batch)
            batch = advantage(batch)
            with model.autocast():
                run.audit(loss, batch)  # acts on the first batch only
            metrics = rollouts.metrics(batch, step, kl)

            # Train. The rows are not shuffled, so a group stays together and runs its prompt once.
            minibatches = batch.chunk(config.minibatches)
            for _epoch in range(config.epochs):
                outs = []
                for minibatch in minibatches:
                    with model.autocast():  # accumulate calls backward, a micro-batch at a time
                        out = accumulate(replica, minibatch, max_tokens=model.micro_batch_tokens)
                    outs.append({**out, "grad_norm": guard.clip(out["total"])})
                    guard.step()
                guard.check(loss, minibatches)  # stops the run if a gradient was not finite
            if kl is not None:
                kl.update(metrics["kl"])

            # Log, and save a checkpoint if one is due.
            frames = (step + 1) * config.answers_per_step
            run.log(rollouts.with_logged_metrics({"frames": frames, **metrics, **summarize(outs)}))

        model.round_to_saved_dtype()
        if run.is_main:
            model.save(run.path / "model")
        return run.finish(
            eval_return=evaluation.measure(run.path / "answers.jsonl"),
            eval_prompts=len(task.held_out),
            frames=config.frames,
            compile_seconds=compile_seconds,
        )


def build_layout(config: GRPOConfig) -> Tokens:
    """Say which answers count. One without a reward is left out, also of its group's baseline."""
    if config.teacher is not None:  # A teacher judges every answer, so the loss must not see the rewards.
        return Tokens(reward="no_reward")
    return Tokens(mask=("next", "rewarded"))


def build_kl(config: GRPOConfig) -> KL | None:
    """Build the KL penalty. The same object serves in the loss and in the reward."""
    if not config.kl_coef:
        return None
    return KL(
        config.kl_coef,
        estimator=config.kl_estimator,
        input_clamp=config.kl_input_clamp,
        output_clamp=config.kl_output_clamp,
        adapt=None if config.kl_target is None else Band(config.kl_target),
    )


def build_scorers(
    config: GRPOConfig, model: LanguageModel, layout: Tokens
) -> list[Callable[[TensorDictBase], object]]:
    """Build what writes the log-probs of the old policy, the reference and the teacher into a batch."""
    scorers: list[Callable[[TensorDictBase], object]] = []
    # With the same weights in float32, the sampler's log-probs are the trainer's, which saves a pass.
    if config.bf16 or model.network.dtype != torch.float32 or config.error_threshold is not None:
        scorers.append(Rescore(model.scorer, layout=layout))
    if config.kl_coef:
        scorers.append(model.load_reference(layout))
    if config.teacher is not None:
        scorers.append(Rescore(model.load_teacher(config.teacher), layout=layout, into="teacher_log_prob"))
    return scorers


def build_advantage(config: GRPOConfig, kl: KL | None, layout: Tokens, run: Run) -> nn.Module:
    """Build the module that writes the advantages into a batch."""
    advantage: nn.Module
    if config.teacher is not None:
        advantage = TeacherAdvantage(layout=layout)
    elif config.kl_in == "reward":  # The penalty differs from token to token, so the advantage must too.
        advantage = ReinforcePlusPlus(baseline="mean", kl=kl, layout=layout, process_group=run.process_group)
    else:  # A group never spans ranks here, so this needs no process group.
        advantage = GroupAdvantage(scale=None if config.objective == "dr_grpo" else "group", layout=layout)
    if config.overlong_buffer is None:
        return advantage
    penalty = OverlongPenalty(config.answer_tokens, config.overlong_buffer, layout=layout)
    return nn.Sequential(penalty, advantage)


def build_loss(config: GRPOConfig, actor: nn.Module, kl: KL | None, layout: Tokens) -> Objective:
    """Build the loss. Its correction and its filter change nothing where sampler and trainer agree."""
    preset = getattr(objectives, config.objective if config.teacher is None else "distill")
    if config.objective == "dr_grpo":
        preset = functools.partial(preset, length=config.answer_tokens)
    return preset(
        actor,
        kl=kl if config.kl_in == "loss" else None,
        correction=Correction(max_weight=config.max_correction),
        filters=[LogProbError(config.error_threshold)],
        layout=layout,
    )
