"""A small game whose action is truly composite: a club, an aim and a power."""

import math
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import normalize
from torchrl.data import Bounded, Categorical, Composite, Unbounded

from objectives_envs.base import BatchEnv

_REACH = (1.25, 1.35, 1.45)  # of putter, wedge and driver at full power, from green, sand and fairway in turn
_MISHIT_REACH = 0.1  # of any club from another lie
_HOLE_RADIUS = 0.2
_COURSE_RADIUS = 2.5
_MAX_WIND = 0.15
_STROKES = 16


class Golf(BatchEnv):
    """Sink as many holes as possible in a round of 16 strokes. Pure torch, on any device.

    - ``observation``: the way to the hole (2), the wind (2) and the ball's lie (one-hot, 3).
    - ``("action", "club")``: one of three. Only the club that suits the lie carries the ball far.
    - ``("action", "aim")``: a vector in the plane, of which only the direction counts.
    - ``("action", "power")``: from -1 (none) to 1 (the club's full reach).
    - ``reward``: how much nearer the ball got, plus 1 for sinking it, whereupon the next hole begins.
    - ``mask_sample``: a gust took the ball, so the step says nothing about the stroke.

    A round is truncated after its last stroke, and terminated if the ball leaves the course.
    A `state_dict` holds the rounds in flight: after `load_state_dict`, the first `reset` continues them.

    Examples:
        >>> env = Golf(2, gust_probability=0.0)
        >>> env.rollout(16, env.scripted_policy)["next", "reward"].ge(1).all().item()
        True
    """

    to_hole: Tensor
    wind: Tensor
    lie: Tensor
    strokes: Tensor
    gust: Tensor
    reach: Tensor
    render_fps = 2
    unclipped_actions = (("action", "aim"),)  # a clip would turn it

    def __init__(
        self, num_envs: int = 1, *, device: torch.device | str = "cpu", gust_probability: float = 0.03
    ) -> None:
        flag = Categorical(2, (num_envs, 1), dtype=torch.bool)
        observation = {"observation": Unbounded((num_envs, 7)), "mask_sample": flag}
        super().__init__(num_envs, device=device, observation=observation)
        stroke = Composite(
            club=Categorical(len(_REACH), (num_envs,)),
            aim=Bounded(-1.0, 1.0, (num_envs, 2)),
            power=Bounded(-1.0, 1.0, (num_envs, 1)),
            shape=(num_envs,),
        )
        self.full_action_spec = Composite(action=stroke, shape=(num_envs,))
        self.reward_spec = Unbounded((num_envs, 1))
        self.gust_probability = gust_probability
        self.register_buffer("to_hole", torch.zeros(num_envs, 2, device=device))
        self.register_buffer("wind", torch.zeros(num_envs, 2, device=device))
        self.register_buffer("lie", torch.zeros(num_envs, dtype=torch.long, device=device))
        self.register_buffer("strokes", torch.zeros(num_envs, 1, dtype=torch.long, device=device))
        self.register_buffer("gust", torch.zeros(num_envs, 1, dtype=torch.bool, device=device))
        self.register_buffer("reach", torch.tensor(_REACH, device=device), persistent=False)
        self._set_seed(int(torch.randint(2**31, ())))

    def scripted_policy(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the stroke that sinks the ball unless a gust comes. It shows the best return there is."""
        to_hole, wind, lie = tensordict["observation"].split((2, 2, len(_REACH)), dim=-1)
        club, flight = lie.argmax(-1), to_hole - wind
        share = flight.norm(dim=-1, keepdim=True) / self.reach[club].unsqueeze(-1)
        stroke = {"club": club, "aim": normalize(flight, dim=-1), "power": 2 * share.clamp(max=1) - 1}
        return tensordict.set("action", stroke)

    def _advance(self, tensordict: TensorDictBase) -> dict[Any, Tensor]:
        stroke = tensordict.get("action")
        club, power = stroke.get("club"), stroke.get("power").clamp(-1, 1)
        reach = torch.where(club == self.lie, self.reach[club], _MISHIT_REACH).unsqueeze(-1)
        flight = normalize(stroke.get("aim"), dim=-1) * reach * (power + 1) / 2 + self.wind
        self.gust.copy_(self._uniform(1) < self.gust_probability)
        flight = torch.where(self.gust, self._uniform(2) - 0.5, flight)

        before = self.to_hole.norm(dim=-1, keepdim=True)
        after = self.to_hole.sub_(flight).norm(dim=-1, keepdim=True)
        sunk = after < _HOLE_RADIUS
        self._place_hole(sunk)
        self.lie.copy_(self._draw_lie())
        self.strokes.add_(1)
        return {
            "reward": before - after + sunk,
            "terminated": after > _COURSE_RADIUS,
            "truncated": self.strokes >= _STROKES,
        }

    def _restart(self, rows: Tensor) -> None:
        if self._continue_at_reset:
            return  # without a draw, so that the rounds go on exactly as they would have
        self._place_hole(rows)
        self.lie.copy_(torch.where(rows.squeeze(-1), self._draw_lie(), self.lie))
        self.strokes.masked_fill_(rows, 0)
        self.gust.masked_fill_(rows, False)

    def _observe(self) -> dict[str, Any]:
        lie = self.lie.unsqueeze(-1) == torch.arange(len(_REACH), device=self.device)
        observation = torch.cat([self.to_hole, self.wind, lie], dim=-1)
        return {"observation": observation, "mask_sample": self.gust.clone()}

    def _resume(self, saved: dict[str, Any]) -> int:
        return 0  # the state_dict holds the rounds

    def render(self) -> Any:
        """Draw the course around the hole, and the first copy's ball."""
        axis = torch.linspace(-_COURSE_RADIUS, _COURSE_RADIUS, 256)
        place, picture = torch.cartesian_prod(axis, axis), torch.zeros(256**2, 3, dtype=torch.uint8)
        picture[place.norm(dim=-1) < _COURSE_RADIUS, 1] = 140
        picture[place.norm(dim=-1) < _HOLE_RADIUS] = 30
        picture[(place + self.to_hole[0].cpu()).norm(dim=-1) < 0.06] = 255
        return picture.reshape(256, 256, 3).numpy()

    def _place_hole(self, rows: Tensor) -> None:
        turn, distance, wind = self._uniform(4).split((1, 1, 2), dim=-1)
        angle = 2 * math.pi * turn
        to_hole = (0.3 + 0.7 * distance) * torch.cat([angle.cos(), angle.sin()], dim=-1)
        self.to_hole.copy_(torch.where(rows, to_hole, self.to_hole))
        self.wind.copy_(torch.where(rows, _MAX_WIND * (2 * wind - 1), self.wind))

    def _draw_lie(self) -> Tensor:
        return torch.randint(len(_REACH), self.batch_size, device=self.device, generator=self._generator)

    def _uniform(self, columns: int) -> Tensor:
        return torch.rand(*self.batch_size, columns, device=self.device, generator=self._generator)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._generator = torch.Generator(self.device).manual_seed(seed)

    def to(self, device: torch.device | str) -> Self:
        """Move the game. A generator cannot move, so the random stream starts again from its seed."""
        before = self.device
        super().to(device)
        if self.device != before:
            self._set_seed(self._generator.initial_seed())
        return self

    def get_extra_state(self) -> dict[str, Any]:
        return {"device": self._generator.device.type, "generator": self._generator.get_state()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state["device"] == self._generator.device.type:  # each kind of device has a state of its own form
            self._generator.set_state(state["generator"])
        self._continue_at_reset = True
