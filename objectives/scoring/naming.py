"""Where each head's action and old log-prob are, when the layout or a joint log-prob has a say."""

from torch import nn

from objectives._utils.keys import Key, show, show_all
from objectives.batch.layout import Layout, as_list
from objectives.scoring.draws import Draw


def named_keys(
    actor: nn.Module, draws: list[Draw], layout: Layout
) -> tuple[dict[Key, Key], dict[Key, Key], Key | None]:
    """By head, the keys of the actions and of the old log-probs; and of their sum, if that is read."""
    own = {key: stored for draw in draws for key, stored in draw.log_prob_keys.items()}
    listed = [key for key in getattr(actor, "dist_sample_keys", ()) if key in own]
    own = {key: own[key] for key in listed} if len(listed) == len(own) else own  # the order of a user's lists
    for key in layout.head_flags():
        if key not in own:
            raise ValueError(f"head_masks names {show(key)}, but the actor's heads are {show_all(own)}.")
    actions = _per_head("action", layout.action_keys() or [], {key: key for key in own})
    named, joint = as_list(layout.old_log_prob), {draw.joint_key for draw in draws}
    if len(named) == 1 and named[0] not in (*own.values(), *joint):
        if layout.head_flags() and len(own) > 1:
            raise ValueError(f"head_masks needs a log-prob per head, not the joint {show(named[0])}.")
        return actions, own, named[0]
    if len(named) > 1:
        return actions, _per_head("old_log_prob", named, own), None
    if len(set(own.values())) < len(own) or (len(own) > 1 and named and named[0] not in joint):
        raise ValueError(
            f"Heads {show_all(own)} need a log-prob each, but share {show_all(named or own.values())}. "
            "Give each its own key: build the actor under set_composite_lp_aggregate(False)."
        )
    # TorchRL's aggregated log-prob has summed the agents and the masked heads, so it cannot serve them.
    usable = len(joint) == 1 and not layout.head_flags() and not layout.per_agent
    return actions, own, joint.pop() if usable else None


def _per_head(name: str, named: list[Key], own: dict[Key, Key]) -> dict[Key, Key]:
    if all(key in own.values() for key in named):
        return own
    if len(named) != len(own):
        raise ValueError(f"{name} names {show_all(named)}, but needs a key for each of {show_all(own)}.")
    return dict(zip(own, named, strict=True))
