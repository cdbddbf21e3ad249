"""Acting for one rollout, in which the weights stay as they are."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensordict import TensorDict
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchrl.envs import ExplorationType, set_exploration_type

from objectives._utils.internals import is_hooked
from objectives.networks.actor import ActorNetwork
from objectives.networks.heads import ChoiceHead, NormalHead, TanhHead
from objectives.networks.layers import Trunk
from objectives.recipes.ppo.normalize import Normalizer
from objectives.recipes.ppo.policy import Policy

# These make the same calls whatever they see, and pass what follows from it only by position.
_PLAIN = {
    Policy,
    Normalizer,
    ActorNetwork,
    Trunk,
    ChoiceHead,
    NormalHead,
    TanhHead,
    nn.ModuleList,
    nn.Linear,
}


def can_replay(policy: nn.Module) -> bool:
    """Whether the policy is made only of the recipe's plain layers, with no hook and no replaced method."""
    return all(
        type(module) in _PLAIN and not is_hooked(module) and not any(map(callable, vars(module).values()))
        for module in policy.modules()
    )


class Replay:
    """From an observation to what an exploring `policy` writes, until its weights or statistics change.

    The first call runs the policy. Where that is safe, later ones repeat only the torch calls that the
    observation went through: not the modules around them, nor what follows from the weights alone.
    """

    def __init__(self, policy: nn.Module) -> None:
        self._policy, self._may_repeat = policy, can_replay(policy)
        self._tape: _Tape | None = None

    def __call__(self, observation: Tensor) -> dict[str, Tensor]:
        if self._tape is not None:
            return self._tape.repeat(observation)
        entries = TensorDict({"observation": observation}, observation.shape[:1])
        with set_exploration_type(ExplorationType.RANDOM), _Tape(observation) as tape:
            written = dict(self._policy(entries).exclude("observation").items())
        if self._may_repeat:
            self._tape = tape.giving(written)
        return written


class _Call(NamedTuple):
    function: Callable[..., Tensor]
    args: list[Any]
    kwargs: dict[str, Any]
    links: list[tuple[int, int]]  # an argument's position, and which earlier value goes there


class _Tape(TorchFunctionMode):
    """The calls that depend on one tensor. That is value 0, and the result of the nth call is value n."""

    def __init__(self, first: Tensor) -> None:
        super().__init__()
        self._calls: list[_Call] = []
        self._values, self._numbers = [first], {id(first): 0}  # kept, so that no id is used twice

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        links = [(at, self._numbers[id(arg)]) for at, arg in enumerate(args) if id(arg) in self._numbers]
        if links and isinstance(out, Tensor):
            self._calls.append(_Call(func, list(args), kwargs or {}, links))
            self._values.append(out)
            self._numbers[id(out)] = len(self._calls)
        return out

    def giving(self, results: dict[str, Tensor]) -> "_Tape":
        self._results = [(key, entry, self._numbers.get(id(entry))) for key, entry in results.items()]
        return self

    def repeat(self, first: Tensor) -> dict[str, Tensor]:
        values = [first]
        for function, args, kwargs, links in self._calls:
            for position, number in links:
                args[position] = values[number]
            values.append(function(*args, **kwargs))
        return {key: fixed if number is None else values[number] for key, fixed, number in self._results}
