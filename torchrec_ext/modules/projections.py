"""Linear layers that an encoder applies to the rows of its item tables."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from torchrec_ext.modules.tables import TableSpec


class TableProjections(nn.ModuleDict):
    """The projections of some of the item ``tables``, by table name.

    Attributes:
        output_dims: Each table's width after its projection, if it has one.
    """

    def __init__(self, tables: Sequence[TableSpec], layers: Mapping[str, nn.Linear]) -> None:
        super().__init__(layers)
        self._widths = {table.name: table.width for table in tables}
        for name, layer in layers.items():
            if layer.in_features != self._widths.get(name):
                raise ValueError(
                    f"projections[{name!r}] has in_features={layer.in_features}, but the item "
                    f"tables' widths are {self._widths}."
                )
        self.output_dims = [
            layers[table.name].out_features if table.name in layers else table.width
            for table in tables
        ]

    def get_layers(self) -> dict[str, nn.Module]:
        """Returns the projections as a plain mapping."""
        return dict(self.items())

    def check_extra_rows(self, extra_rows: Mapping[str, Tensor]) -> None:
        """Raises ``ValueError`` unless each entry is a matrix as wide as its projected table."""
        for name, rows in extra_rows.items():
            if name not in self:
                raise ValueError(f"extra_rows names {name!r}, which is not a projected table.")
            if rows.shape[1:] != (width := self._widths[name],):
                raise ValueError(
                    f"extra_rows[{name!r}] must have shape [n, {width}]; got {list(rows.shape)}."
                )
