"""The plain score function."""

from dataclasses import dataclass

from objectives.functional.surrogates.protocol import PolicyInputs, Surrogate


@dataclass
class Reinforce:
    """The score-function surrogate, A·log π (Williams, 1992). It needs no old log-prob."""

    def __call__(self, step: PolicyInputs) -> Surrogate:
        return Surrogate(gain=step.advantage * step.log_prob)
