"""Rewards as a user would write them."""


def sevens(prompt, completion, answer):
    return completion.count("7") / 4


def only_short(prompt, completion, answer):
    return {0: 1.0, 1: 1.0, 2: 1.0, 3: float("nan")}.get(len(completion))


def never(prompt, completion, answer):
    return None


def broken(prompt, completion, answer):
    return 1 / 0


def of_one_argument(completion):
    return 0


def wrapped(*args, **kwargs):
    return 0


def lengths(completions, answer, trainer_state, **kwargs):
    return [10 * trainer_state.global_step + trainer_state.max_steps for _ in completions]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(data_source == "sums" and ground_truth == extra_info["index"] + 1)}


def only_some_prompts(prompt, completion, answer):
    return 1 + sum(map(ord, completion)) / 100 if int(answer) % 2 else 0


def only_one_prompt(prompt, completion, answer):
    return len(completion) if answer == "1" else None


def logs(completions, log_metric, trainer_state, **kwargs):
    log_metric("tests/passed", trainer_state.global_step)
    log_metric("tests/passed", trainer_state.global_step + 1)
    log_metric("reward", 9)
    return [len(completion) for completion in completions]
