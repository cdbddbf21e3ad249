"""Stores what a user of one release would have: run folders, pickled modules and their state_dicts.

    PYTHONPATH=CHECKOUT:CHECKOUT/envs python tests/data/stored/make.py COMMIT

CHECKOUT holds the release's code, and COMMIT is one of `RELEASES`. It writes COMMIT.tar.xz here.
"""

import copy
import importlib
import inspect
import os
import shutil
import signal
import sys
import tarfile
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from tokenizers import Tokenizer, decoders, models

import objectives as o
from objectives import cli, compat, lm
from objectives.recipes.ppo import load_policy, make_actor, make_critic
from objectives.recipes.run import Run
from objectives_envs import make_env

RELEASES = ("ccad08a", "cdd0c8a")
WORK = Path("/tmp/stored")  # a run records absolute paths
DRIFT = "stored_tasks:Drift-v0"

_PPO = (
    "--frames 128 --num-envs 2 --frames-per-batch 32 --minibatch-size 12 --epochs 2 --eval-episodes 2 "
    "--hidden 4"
)
_GRPO = (
    "grpo --model base --data prompts.csv --reward stored_tasks:digits --steps 4 --max-new-tokens 4 "
    "--lr 0.02 --prompts-per-step 2 --group-size 4 --eval-prompts 3"
)
# Each release stores its own cases and those of the releases before it.
RUNS = {
    "ccad08a": {
        "ppo": f"ppo {_PPO} --kl-target 0.0001",
        "ppo_gymnasium": f"ppo {_PPO} --env {DRIFT} --tanh --kl-coef 0.5 --no-trace",
        "mappo": f"mappo {_PPO} --env vmas:dispersion --no-trace",
        "grpo": f"{_GRPO} --kl-coef 0.1 --kl-target 0.01",
        "grpo_async": f"{_GRPO} --collector async",
    },
    "cdd0c8a": {
        "ppo_memory": f"ppo {_PPO} --env CartPole-v1 --memory gru --normalize-values --no-trace",
        "mappo_groups": f'mappo {_PPO} --env stored_tasks.py:Hunt --env-kwargs {{"length":7}} --no-trace',
        "grpo_lora": f"{_GRPO} --lora-rank 2 --kl-coef 0.1",
        "grpo_windows": f"{_GRPO} --data windows.csv --eval-data unicode.csv",
    },
}


def up_to(release, cases):
    return {
        name: case for each in RELEASES[: RELEASES.index(release) + 1] for name, case in cases[each].items()
    }


def language_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=15, eos_token_id=2, pad_token_id=2, initializer_range=0.3, **sizes)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def control(build, name="golf", actor_options=None, critic_options=None, **env_options):
    """A module on the networks of `make_actor` and `make_critic`, and a rollout with advantages."""

    def case():
        env = make_env(name, num_envs=2, seed=0, **env_options)
        layout = o.Agents("agents") if name.startswith("vmas:") else o.Steps()
        actor = make_actor(env, hidden=(4,), **actor_options or {})
        shown = {"actor": actor} if "actor" in inspect.signature(make_critic).parameters else {}
        critic = make_critic(env, hidden=(4,), **shown, **critic_options or {})

        def batch():
            with torch.no_grad():
                rollout = env.rollout(5, TensorDictSequential(actor, critic), break_when_any_done=False)
            return o.GAE(critic, gamma=0.9, lmbda=0.8, layout=layout)(rollout)

        return build(actor, critic), batch

    return case


def tokens(build):
    """A module, and two groups of answers with every entry that a part may read."""

    def batch():
        places, log_prob = torch.arange(6), -torch.rand(6, 6) - 1
        present = places < torch.tensor([6, 4, 5, 6, 3, 6])[:, None]
        others = ("old_log_prob", "ref_log_prob", "generation_log_prob", "teacher_log_prob")
        return TensorDict(
            {name: log_prob + 0.2 * torch.randn(6, 6) for name in others},
            batch_size=[6],
        ).update(
            {
                "tokens": torch.randint(3, 15, (6, 6)),
                "attention_mask": present,
                "token_mask": present & (places >= 2),
                "log_prob": log_prob,
                "entropy": torch.rand(6, 6),
                "state_value": torch.randn(6, 6, 1),
                "advantage": torch.randn(6, 1),
                "group_id": torch.tensor([0, 0, 0, 1, 1, 1]),
                "style": torch.rand(6, 1),
                "skip": torch.arange(6) == 1,
                "next": {"reward": torch.rand(6, 1)},
            }
        )

    return lambda: (build(), batch)


def policy_term(*parts, **options):
    return tokens(lambda: o.Objective(None, terms=[o.PolicyTerm(*parts, **options)], layout=o.Tokens()))


def _guarded():
    filters = [o.Drop("skip"), o.LogProbError(2.0)]
    kl = o.KL(0.1, adapt=o.Proportional(0.1, horizon=100))
    return o.grpo(None, kl=kl, correction=o.Correction(max_weight=1.1), filters=filters)


def _ppo(actor, critic):
    kl = o.KL(0.3, estimator="exact", adapt=o.Band(0.01))
    return o.ppo(actor, critic, entropy_coef=0.1, value_clip=0.2, kl=kl)


def _normed(actor, critic):
    norm = o.ValueNorm()
    norm.update(3 * torch.randn(9, 1))
    terms = [
        o.PolicyTerm(o.Clip(0.2), coef=0.5, name="gain"),
        o.ValueTerm(critic, value_norm=norm),
        o.NLLTerm(0.1),
    ]
    return o.Objective(actor, terms=terms)


def _scorer(**options):
    return lm.TokenScorer(language_model(), temperature=0.8, **options)


def modules(release):
    """By name, a function that returns a module and a function that returns a batch for it."""
    first = {
        "ppo": control(_ppo),
        "ppo_tanh": control(o.ppo, "Pendulum-v1", {"tanh": True}),
        "ppo_half_bounded": control(_ppo, DRIFT),
        "ppo_bf16": control(o.ppo, "CartPole-v1", {"bf16": True}, {"bf16": True}),
        "mappo": control(o.mappo, "vmas:dispersion", critic_options={"central": True}),
        "actor": control(lambda actor, critic: actor),
        "gae": control(lambda actor, critic: o.GAE(critic, gamma=0.7, lmbda=0.6)),
        "td_error": control(lambda actor, critic: o.TDError(critic, key="priority")),
        "rescore": control(lambda actor, critic: o.Rescore(actor)),
        "whiten": control(lambda actor, critic: o.Whiten()),
        "compat_clip": control(compat.ClipPPOLoss, "CartPole-v1"),
        "compat_kl": control(compat.KLPENPPOLoss, "CartPole-v1"),
        "grpo": tokens(_guarded),
        "dapo": tokens(lambda: o.dapo(None)),
        "dr_grpo": tokens(lambda: o.dr_grpo(None, length=7)),
        "gspo": tokens(lambda: o.gspo(None)),
        "cispo": tokens(lambda: o.cispo(None)),
        "dual_clip": policy_term(o.Clip((0.1, 0.3), dual=1.2)),
        "gmpo": policy_term(o.GMPO(0.1)),
        "sapo": policy_term(o.SAPO()),
        "reinforce": policy_term(o.Reinforce()),
        "group": tokens(lambda: o.GroupAdvantage(scale="batch")),
        "gdpo": tokens(lambda: o.GDPO({("next", "reward"): 1.0, "style": 0.5})),
        "uniform_groups": tokens(o.FlagUniformGroups),
        "reinforce_pp": tokens(lambda: o.ReinforcePlusPlus(baseline="mean", kl=o.KL(0.1, estimator="k1"))),
        "token_gae": tokens(lambda: o.TokenGAE(None, gamma=0.9, lmbda=o.LengthAdaptive(0.5))),
        "lm_grpo": tokens(lambda: o.grpo(_scorer(entropy=True))),
        "lm_rescore": tokens(lambda: o.Rescore(_scorer(), layout=o.Tokens(), into="ref_log_prob")),
    }
    if release == "ccad08a":
        return first
    return first | {
        "ppo_cnn": control(_ppo, DRIFT, flatten=False),
        "ppo_lstm": control(_ppo, "CartPole-v1", {"memory": "lstm"}),
        "value_norm": control(_normed),
        "vtrace": control(lambda actor, critic: o.VTrace(actor, critic, gamma=0.9)),
        "dppo": policy_term(o.DPPO(0.02)),
        "vespo": policy_term(o.VESPO()),
        "off_policy_mask": policy_term(o.Clip(0.2), correction=o.OffPolicyMask(0.01)),
        "distill": tokens(lambda: o.distill(None)),
        "teacher": tokens(o.TeacherAdvantage),
        "overlong": tokens(lambda: o.OverlongPenalty(4, 2)),
        "lm_scorer": tokens(lambda: _scorer(value_head=True, teacher_top_k=3)),
    }


def results(module, batch):
    """The entries that `module` writes or returns, with its random draws fixed."""
    torch.manual_seed(1)
    out = module(batch.clone())
    return {
        key: entry.detach().clone() for key in module.out_keys if (entry := out.get(key, None)) is not None
    }


def as_plain(batch):
    """Without TensorDict's own classes, whose pickles are not ours to keep."""
    parts = {
        key: as_plain(part) if isinstance(part, TensorDict) else part.clone() for key, part in batch.items()
    }
    return parts, tuple(batch.batch_size)


def from_plain(plain):
    parts, size = plain
    return TensorDict({key: from_plain(x) if isinstance(x, tuple) else x for key, x in parts.items()}, size)


def _store_module(name, case):
    torch.manual_seed(0)
    module, make_batch = case()
    batch = make_batch()
    with torch.no_grad():
        for weight in module.parameters():  # so that no ratio is 1, and no fresh module gives these numbers
            weight.add_(0.1 * torch.randn_like(weight))
    results(module, batch)  # so that the pickle holds its caches
    torch.save(module, f"modules/{name}.pt")
    record = {"batch": as_plain(batch), "state_dict": copy.deepcopy(module.state_dict())}
    record |= {"results": results(module, batch), "transformers": hf.__version__}
    torch.save(record, f"modules/{name}.record.pt")


def _store_run(name, arguments):
    """runs/NAME is stopped after two iterations of four. finished/NAME is what the release makes of it."""
    log = Run.log

    def log_and_stop(run, metrics):
        if run.iteration == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        log(run, metrics)

    with mock.patch.object(Run, "log", log_and_stop):
        status = cli.main(
            ["train", *arguments.split(), "--no-progress", "--device=cpu", f"--out=runs/{name}"]
        )
    assert status == 128 + signal.SIGTERM
    assert cli.main(["resume", str(shutil.copytree(f"runs/{name}", f"finished/{name}"))]) == 0
    for needless in ("checkpoint.previous.pt", "curve.png", "model/README.md"):
        Path("finished", name, needless).unlink(missing_ok=True)
    if "ppo" in name:
        policy = load_policy(f"finished/{name}")
        torch.save(policy, f"policies/{name}.pt")


def _store_task():
    symbols = ["<unk>", "<s>", "</s>", *"0123456789+="]
    characters = Tokenizer(models.BPE({s: index for index, s in enumerate(symbols)}, [], unk_token="<unk>"))
    characters.decoder = decoders.Fuse()
    hf.PreTrainedTokenizerFast(
        tokenizer_object=characters, eos_token="</s>", pad_token="</s>"
    ).save_pretrained("base")
    torch.manual_seed(0)
    language_model().save_pretrained("base")
    Path("prompts.csv").write_text(
        "prompt,answer\n" + "".join(f"{7 * n}+1=,{7 * n + 1}\n" for n in range(25))
    )
    Path("windows.csv").write_text("prompt,answer\n1€+1=,2\n2€+1=,3\n3€+1=,4\n", encoding="windows-1252")
    Path("unicode.csv").write_text("prompt,answer\n4€+1=,5\n5€+1=,6\n", encoding="utf-8")


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(release):
    here = Path(__file__).resolve().parent
    for name in ("modules", "policies"):
        (WORK / name).mkdir(parents=True)
    os.chdir(WORK)
    shutil.copy(here / "stored_tasks.py", WORK)
    sys.path.insert(0, str(WORK))
    importlib.import_module("stored_tasks")
    try:
        _store_task()
        for name, case in modules(release).items():
            _store_module(name, case)
        for name, arguments in up_to(release, RUNS).items():
            _store_run(name, arguments)
        with tarfile.open(here / f"{release}.tar.xz", "w:xz", preset=9) as archive:
            for name in ("base", *map(str, Path().glob("*.csv")), "modules", "policies", "runs", "finished"):
                archive.add(name, filter=_anonymous)
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main(sys.argv[1])
