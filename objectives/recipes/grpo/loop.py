"""The GRPO recipe, from top to bottom. Copy this file to change it."""

from typing import Any, cast

import torch
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

from objectives.recipes.grpo import parts
from objectives.recipes.grpo.config import GRPOConfig
from objectives.recipes.grpo.evaluation import Exam
from objectives.recipes.grpo.metrics import batch_metrics
from objectives.recipes.grpo.model import LanguageModel
from objectives.recipes.grpo.prepare import Prepare
from objectives.recipes.grpo.rollouts import open_rollouts
from objectives.recipes.grpo.task import check_held_out, load_reward, load_task, reporting_task_errors
from objectives.recipes.grpo.update import Update
from objectives.recipes.run import Run


def train(config: GRPOConfig, *, resume: bool = False) -> dict[str, Any]:
    """Train, or continue the run in ``config.out``, and return its summary.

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
        config.check_sharing(run.world_size)
        task, reward = load_task(config), load_reward(config.reward)
        check_held_out(config, task, run.path)
        model = LanguageModel(config, run.device)
        rollouts = run.closing(open_rollouts(model, task.train, reward, run))
        exam = Exam(model, task.held_out, reward, run.process_group)

        kl = parts.build_kl(config)
        loss = parts.build_loss(config, model.scorer, kl)
        optimizer = torch.optim.Adam(loss.parameters(), lr=cast(float, config.lr), fused=True)
        prepare, update = Prepare(model, kl, run), Update(model, loss, optimizer, run)
        storage = LazyTensorStorage(rollouts.env.batch_size[0], device=run.device)
        # Unshuffled, so that a group stays together and runs its prompt once.
        buffer = TensorDictReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement(shuffle=False))

        shared: dict[str, Any] = {"policy": model.weights, "optimizer": optimizer}
        shared |= {} if kl is None else {"kl": kl}
        run.start(config.steps, shared=shared, per_rank={"rollouts": rollouts}, x="iteration", y="reward")
        if run.iteration == 0:
            run.summary["eval_return_before"] = exam.take(run.path / "answers_before.jsonl")

        for step in range(run.iteration, config.steps):
            batch = prepare(rollouts.collect(step))
            with model.autocast():
                run.audit(loss, batch)  # acts on the first batch only
            buffer.empty()
            buffer.extend(batch)
            metrics = batch_metrics(batch, step, kl, run.process_group) | update(buffer)
            if kl is not None:
                kl.update(metrics["kl"])
            run.log({"frames": (step + 1) * config.answers_per_step, **metrics})

        model.round_as_saved()
        if run.is_main:
            model.save(run.path / "model")
        score = exam.take(run.path / "answers.jsonl")
        sizes = {"eval_prompts": len(task.held_out), "frames": config.frames}
        return run.finish(eval_return=score, **sizes, compile_seconds=update.compile_seconds)
