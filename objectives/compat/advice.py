"""An audit's advice, for a loss that has TorchRL's options in place of an `Objective`'s."""

import re

_REWORDED = {
    r"pass layout=\w+\(state_value=\.\.\.\)": "call set_keys(value=...)",
    r"pass layout=\w+\(old_log_prob=\.\.\.\)": "call set_keys(sample_log_prob=...)",
    r"pass layout=\w+\((advantage|value_target|reward|done|terminated|action)=": r"call set_keys(\1=",
    r'give the layout mask="mask"': 'set loss_mask_key = "mask"',
    r", or keep each step's trajectory id.*?\.\.\.\)": "",
    r"if the lag is meant, add a Correction": "if the lag is meant, pass delay_actor=True",
    r"; without them use a sampled estimator[^.]*": "",
    r"Check the layout and its": "Check its",
    r" (If|For|Make)\b((?!\. [A-Z]).)*layout=((?!\. [A-Z]).)*\.( Otherwise)?": "",
    r"(?<=\.) make ": " Make ",
}


def reworded(message: str) -> str:
    for pattern, words in _REWORDED.items():
        message = re.sub(pattern, words, message)
    return message
