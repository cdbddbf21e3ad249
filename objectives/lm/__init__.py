"""Language models: token log-probs from hidden states, and Hugging Face models as TensorDict modules."""

from objectives._utils.extras import require

require("transformers", "lm")

from objectives.functional.token_scores import TokenScores, score_tokens  # noqa: E402
from objectives.lm.adapter import from_torchrl  # noqa: E402
from objectives.lm.balance import BalanceTerm  # noqa: E402
from objectives.lm.chats import from_chats  # noqa: E402
from objectives.lm.critic import TokenCritic  # noqa: E402
from objectives.lm.sampler import TokenSampler  # noqa: E402
from objectives.lm.scorer import TokenScorer  # noqa: E402
from objectives.lm.turns import Turn, from_turns  # noqa: E402

__all__ = [
    "BalanceTerm",
    "TokenCritic",
    "TokenSampler",
    "TokenScorer",
    "TokenScores",
    "Turn",
    "from_chats",
    "from_torchrl",
    "from_turns",
    "score_tokens",
]
