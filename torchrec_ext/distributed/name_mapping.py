"""Which entry of a checkpoint each entry of a model's state dict is loaded from."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torchrec_ext.errors import UserError


@dataclass(frozen=True)
class NameMapping:
    """The arguments of ``Checkpoints.load`` that make a load partial.

    Each name is a prefix of state-dict keys that ends at a dot, or a whole key.
    """

    rename: Mapping[str, str] = field(default_factory=dict)
    skip: Collection[str] = ()
    allow_missing: Collection[str] = ()
    allow_growth: Collection[str] = ()

    def __post_init__(self) -> None:
        for argument in ("skip", "allow_missing", "allow_growth"):
            if isinstance(value := getattr(self, argument), str):
                raise UserError(f"{argument} takes a list of names; got the string {value!r}.")

    def map_names(self, stored_names: Collection[str]) -> dict[str, str]:
        """Returns the stored name of each entry to load, by its name in the model."""
        sources: dict[str, str] = {}
        for stored_name in sorted(stored_names):
            name = self._apply_rename(stored_name)
            if _has_prefix(stored_name, self.skip) or _has_prefix(name, self.skip):
                continue
            if (other := sources.setdefault(name, stored_name)) != stored_name:
                raise UserError(f"rename maps both {other} and {stored_name} to {name}.")
        return sources

    def find_mismatches(
        self, stored_names: Collection[str], model_names: Collection[str]
    ) -> Iterator[str]:
        """Yields the names that only one side has, and the prefixes that match no name."""
        renamed = [self._apply_rename(name) for name in stored_names]
        for argument, names, side in (
            ("rename", stored_names, "checkpoint"),
            ("skip", [*stored_names, *renamed, *model_names], "checkpoint or the model"),
            ("allow_missing", model_names, "model"),
            ("allow_growth", model_names, "model"),
        ):
            for prefix in getattr(self, argument):
                if not any(_has_prefix(name, [prefix]) for name in names):
                    yield f"{argument} has {prefix!r}, which matches nothing in the {side}"
        sources = self.map_names(stored_names)
        for name, stored_name in sources.items():
            if name not in model_names:
                alias = "" if name == stored_name else f", renamed to {name},"
                yield f"{stored_name}{alias} is only in the checkpoint"
        optional, renamed_names = [*self.skip, *self.allow_missing], set(renamed)
        for name in model_names:
            if name not in renamed_names and not _has_prefix(name, optional):
                yield f"{name} is only in the model"

    def is_loadable(self, name: str, stored_shape: Sequence[int], shape: Sequence[int]) -> bool:
        """Returns whether the shapes are equal, or ``name`` is a matrix that may have more rows."""
        if len(shape) == len(stored_shape) == 2 and _has_prefix(name, self.allow_growth):
            return stored_shape[0] <= shape[0] and stored_shape[1] == shape[1]
        return stored_shape == shape

    def _apply_rename(self, name: str) -> str:
        prefixes = [prefix for prefix in self.rename if _has_prefix(name, [prefix])]
        if not prefixes:
            return name
        prefix = max(prefixes, key=len)
        suffix = name.removeprefix(prefix).removeprefix(".")
        return ".".join(filter(None, [self.rename[prefix], suffix]))


def _has_prefix(name: str, prefixes: Collection[str]) -> bool:
    return any(prefix in ("", name) or name.startswith(f"{prefix}.") for prefix in prefixes)
