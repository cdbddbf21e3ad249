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
