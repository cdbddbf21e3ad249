"""The filter that drops flagged samples."""

from dataclasses import KW_ONLY, dataclass

from objectives._utils.keys import Key, as_key, missing, path
from objectives._utils.settings import Settings
from objectives.batch.layout import Layout
from objectives.batch.metrics import Nothing, Sum
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.filters.protocol import FilterOutput


@dataclass
class Drop(Settings):
    """Drops the samples whose flag is true, and reports their number as `num_<key>_filtered`.

    Attributes:
        key: The flag. A plain key is looked up under `"next"` first, where an environment's step writes it.
        required: If false, a batch without the flag drops nothing.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=[[1, 1], [1, 0]], overlong=[True, False], batch_size=[2])
        >>> o.grpo(None, filters=[o.Drop("overlong")]).count(batch).decisions
        tensor(1)
    """

    key: Key
    _: KW_ONLY
    required: bool = True

    def __post_init__(self) -> None:
        vars(self)["key"] = as_key("The flag", self.key)

    @property
    def reports(self) -> tuple[str, ...]:
        return (f"num_{path(self.key)[-1]}_filtered",)

    def reads(self, layout: Layout) -> list[Key]:
        return [("next", self.key), self.key] if isinstance(self.key, str) else [self.key]

    def __call__(self, view: BatchView, valid: Selection) -> FilterOutput:
        for key in self.reads(view.layout):
            if view.find(key) is not None:
                flag = view.flag(key)
                return FilterOutput(~flag, {self.reports[0]: Sum(flag, view.counted(flag, valid))})
        if self.required:
            raise missing(self.reads(view.layout), view.batch, "Store the flag, or pass required=False.")
        return FilterOutput(None, {self.reports[0]: Nothing()})
