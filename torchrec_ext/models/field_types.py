"""Constrained Pydantic field types that several models' settings use."""

from typing import Annotated

from pydantic import Field

DropoutRate = Annotated[float, Field(ge=0, lt=1)]
# Without the upper bound, a mistyped width fails in the allocator, which names no key.
Widths = tuple[Annotated[int, Field(gt=0, le=2**16)], ...]
