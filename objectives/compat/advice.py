"""An audit's advice, for a loss that has TorchRL's options in place of an `Objective`'s."""

import re

_REWORDED = {
    r"pass layout=\w+\(state_value=": "call set_keys(value=",
    r"pass layout=\w+\(old_log_prob=": "call set_keys(sample_log_prob=",
    r"pass layout=\w+\((advantage|value_target|reward|done|terminated|action)=": r"call set_keys(\1=",
    r'give the layout mask="mask"': 'set loss_mask_key = "mask"',
    r"If these are weights, .*? otherwise store": "Store",
    r"If the last dimension is agents, .*? Otherwise make": "Make",
    r", or keep each step's trajectory id.*?\.\.\.\)": "",
    r"add a Correction": "pass delay_actor=True",
    r"; without them use a sampled estimator[^.]*": "",
    r"the layout and ": "",
    r" (If|For) [^.]* layout=\w+\(.*?\)\.": "",  # what has no counterpart
}


def reworded(message: str) -> str:
    for pattern, words in _REWORDED.items():
        message = re.sub(pattern, words, message)
    return message
