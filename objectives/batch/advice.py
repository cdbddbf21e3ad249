"""What to tell a user whose batch lacks an entry."""

from tensordict import TensorDictBase

from objectives._utils.keys import Key
from objectives.batch.layout import Layout

NO_OLD_LOG_PROB = (
    "It is the log-prob from the time of acting. Build the actor with return_log_prob=True, "
    "or run Rescore(actor) on the batch before the first update."
)
NO_ACTOR = "With actor=None the batch must hold it, with its graph."
_ADVICE = {
    "advantage": "Run an advantage module such as GAE or GroupAdvantage on the batch first.",
    "value_target": "Run GAE or TokenGAE on the batch first.",
    "state_value": "Store the critic's values from before the update, as GAE(critic) does.",
    "ref_log_prob": 'Score the batch with the reference policy first: Rescore(ref, into="ref_log_prob").',
    "generation_log_prob": "Store the log-probs that the sampler saw.",
    "group_id": "Give the answers to one prompt the same id.",
    "terminated": "It tells an episode's true end from a time limit, which done alone cannot.",
}


def advice_for(key: Key, batch: TensorDictBase, layout: Layout) -> str:
    dims = len(layout.shape_of(batch))
    for name, group in batch.items():
        if isinstance(group, TensorDictBase) and group.ndim > dims and key in group:
            return f'It is under "{name}". If those are agents, pass layout=Agents("{name}").'
    for name in layout.__dataclass_fields__:  # torch 2.11 cannot trace vars(layout)
        if getattr(layout, name) == key:
            rename = (
                f"If it has another key, pass layout={type(layout).__name__}({name}=...) or use set_keys."
            )
            return f"{_ADVICE.get(name, '')} {rename}".strip()
    return "Store it, or correct the key."
