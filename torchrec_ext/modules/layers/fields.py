"""Concatenation of named field vectors into one tensor."""

from collections.abc import Iterable, Mapping
from typing import Protocol

import torch
from torch import Tensor


class Keyed(Protocol):
    """A ``KeyedTensor``, or the awaitable for one that a sharded collection returns."""

    def keys(self) -> list[str]: ...
    def length_per_key(self) -> list[int]: ...
    def key_dim(self) -> int: ...
    def values(self) -> Tensor: ...
    def to_dict(self) -> dict[str, Tensor]: ...


type FieldVectors = Tensor | Mapping[str, Tensor] | Keyed


def join_fields(vectors: FieldVectors, widths: Mapping[str, int]) -> Tensor:
    """``[n, total width]``: the fields of ``widths``, in its order.

    Named vectors are selected by name, because sharding reorders a ``KeyedTensor``'s keys. A
    tensor, ``[n, total width]`` or ``[n, fields, width]``, must be in that order already.
    """
    return _join_fields(vectors, dict(widths))


@torch.fx.wrap
def _join_fields(vectors: FieldVectors, widths: dict[str, int]) -> Tensor:
    """A leaf in `torch.fx` traces, whichever module calls `join_fields`."""
    if isinstance(vectors, Tensor):
        if vectors.ndim < 2 or vectors.flatten(1).shape[1] != sum(widths.values()):
            raise ValueError(
                f"expected {sum(widths.values())} values per row for the fields {widths}; "
                f"got a tensor of {list(vectors.shape)}"
            )
        return vectors.flatten(1)
    if not isinstance(vectors, Mapping):
        layout = list(zip(vectors.keys(), vectors.length_per_key(), strict=True))
        if vectors.key_dim() == 1 and layout == list(widths.items()):
            return vectors.values()
        vectors = vectors.to_dict()
    for name, width in widths.items():
        if name not in vectors:
            raise ValueError(f"field {name!r} is missing; the input has {list(vectors)}")
        if vectors[name].shape[1:] != (width,):
            raise ValueError(
                f"field {name!r} must be [n, {width}]; got {list(vectors[name].shape)}"
            )
    return torch.cat([vectors[name] for name in widths], dim=1)


def get_field_indices(names: Iterable[str], fields: Iterable[str], argument: str) -> list[int]:
    """The index in ``fields`` of each of ``names``. Errors call them ``argument``."""
    if isinstance(names, str):
        raise ValueError(f"`{argument}` takes a list of names; got the string {names!r}")
    names, fields = list(names), list(fields)
    if unknown := [name for name in names if name not in fields]:
        raise ValueError(f"`{argument}` names {unknown}, which are not among the fields {fields}")
    return [fields.index(name) for name in names]
