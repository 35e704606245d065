"""Constraints on where the planner may put a table."""

from typing import Literal

from pydantic import Field

from torchrec_ext.config.base import OneOrMore, Section

Sharding = Literal[
    "data_parallel",
    "table_wise",
    "row_wise",
    "column_wise",
    "table_row_wise",
    "table_column_wise",
    "grid_shard",
]
Kernel = Literal["fused", "fused_uvm", "fused_uvm_caching"]


class TableConstraints(Section):
    """What the planner may choose from for one table.

    Attributes:
        sharding: The sharding types allowed: one name, or a list. By default the planner chooses.
        kernel: The kernels allowed for a table that isn't replicated: one name, or a list. The
            ``uvm`` kernels keep the table in host memory, which is slower, so they are opt-in.
        column_width: The narrowest column shard. FBGEMM needs a multiple of 4.
        cache_load_factor: The fraction of a ``fused_uvm_caching`` table that is cached on the GPU.
    """

    sharding: OneOrMore[Sharding] = ()
    kernel: OneOrMore[Kernel] = ()
    column_width: int | None = Field(default=None, gt=0, multiple_of=4)
    cache_load_factor: float | None = Field(default=None, gt=0, lt=1)
