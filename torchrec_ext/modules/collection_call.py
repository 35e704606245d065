"""One call of a collection that returns single rows, along with its other features' outputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import Awaitable

from torchrec_ext import _torchrec_compat as compat
from torchrec_ext.modules.features import Feature
from torchrec_ext.modules.tables import (
    CollectionSpec,
    TableSpec,
    get_frozen_tables,
    get_world_size,
    is_sharded,
)
from torchrec_ext.ops import jagged

# FBGEMM's CUDA kernels give each bag one warp or one thread, so a single bag would run serially.
_CUDA_BAG_COUNT = 4096
# The backward pass that last updated each sharded collection.
_BACKWARD_PASS_IDS: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


class Channel(NamedTuple):
    """Tables that have the same sequence features, and the keys that carry their IDs.

    A table's output doesn't depend on which of its features an ID comes from, so the IDs of
    events and candidates are divided among the keys in whichever way fills the fewest bags.
    """

    tables: tuple[TableSpec, ...]
    keys: tuple[str, ...]


class EncoderFeatures(KeyedJaggedTensor):
    """Marks a call of a collection as its encoder's."""


class CallResult(NamedTuple):
    """The rows of each channel's IDs by table name, and the other features by output name."""

    rows: dict[str, Tensor]
    others: dict[str, Tensor]


class CollectionCall:
    """Calls one collection's own ``forward``, which is the only lookup path on every device.

    Args:
        spec: The collection.
        sequence_features: By table name, the features whose IDs are looked up as single rows.
        allows_missing: Whether an ID may be -1, which gives a zero vector.

    Attributes:
        other_outputs: The table and key of each remaining output, by the output's name.
        message_dtype: The dtype in which IDs are sent to other ranks.
    """

    def __init__(
        self,
        spec: CollectionSpec,
        sequence_features: Mapping[str, frozenset[str]],
        allows_missing: bool = False,
    ) -> None:
        self.is_pooled, self.is_managed = spec.is_pooled, spec.tables[0].is_managed
        self.tables, self.allows_missing = spec.tables, allows_missing and not self.is_managed
        self.keys = list(dict.fromkeys(key for table in spec.tables for key in table.features))
        self.other_outputs = {
            output_name: (table, key)
            for table in spec.tables
            for key, output_name in table.features.items()
            if key not in sequence_features.get(table.name, ())
        }
        self.other_keys = list(dict.fromkeys(key for _, key in self.other_outputs.values()))
        self.channels = _assign_channels(spec, sequence_features, self.other_keys)
        # Leaves room for a sharder to round the shards' sizes up.
        fits_int32 = not self.is_managed and all(t.row_count < 2**30 for t in spec.tables)
        self.message_dtype = torch.int32 if fits_int32 else torch.int64

    def start(
        self,
        collection: Any,
        ids: Sequence[Tensor],
        others: Mapping[str, Feature],
        empty_ids: Tensor,
    ) -> Callable[[], CallResult]:
        """Starts a lookup, and returns a function that waits for its result.

        Args:
            collection: The collection, which may have been sharded or quantized.
            ids: The IDs of each channel.
            others: Either all of ``other_keys`` or none of them.
            empty_ids: An empty vector on the IDs' device.
        """
        given = {key: others[key] for key in self.other_keys if key in others}
        valid_ids, valid = ids, given
        if self.allows_missing:
            valid_ids = [values.clamp(min=0) for values in ids]
            valid = {key: self._remove_missing(feature) for key, feature in given.items()}
        strides = {key: feature.lengths.shape[0] for key, feature in given.items()}
        if self.is_pooled and any(
            count != strides[self.other_keys[0]] for count in strides.values()
        ):
            raise ValueError(f"Pooled features need equal batch sizes; got {strides}.")
        frozen, arguments = get_frozen_tables(collection), (collection, valid_ids, valid, empty_ids)
        if torch.is_grad_enabled() and len(frozen) < len(self.tables):
            get_values = self._call_collection(*arguments)
        else:
            with (
                torch.no_grad(),
                compat.preserve_optimizer_step(collection),
                _suspend_id_tracking(collection),
            ):
                get_values = self._call_collection(*arguments)

        def get_result() -> CallResult:
            values = get_values()
            for table in self.tables:
                if table.name in frozen:
                    values |= {
                        n: values[n].detach() for n in table.features.values() if n in values
                    }
            if is_sharded(collection):
                _reject_second_step(collection, values.values())
            rows = {
                table.name: self._read_rows(values[table.features[channel.keys[0]]], channel_ids)
                for channel, channel_ids in zip(self.channels, ids, strict=True)
                for table in channel.tables
            }
            outputs = {
                name: self._read_other(values[name], table, given[key], valid[key])
                for name, (table, key) in self.other_outputs.items()
                if given
            }
            return CallResult(rows, outputs)

        return get_result

    def remap_ids(self, collection: Any, ids: Sequence[Tensor]) -> list[Tensor]:
        """The current rows of each channel's raw ``ids`` in a managed-collision collection."""
        remapper: Any = compat.get_id_remapper(collection)
        with _suspend_id_tracking(collection):
            output = _wait(remapper(self._build_features(collection, ids, {}, ids[0][:0])))
        values = {key: feature.values() for key, feature in output.to_dict().items()}
        return [torch.cat([values[key] for key in channel.keys]) for channel in self.channels]

    def _call_collection(
        self,
        collection: Any,
        ids: Sequence[Tensor],
        given: Mapping[str, Feature],
        empty_ids: Tensor,
    ) -> Callable[[], dict[str, Tensor]]:
        """Returns a function that waits for the values, by output name.

        A table's rows are all under its channel's first key, and may be followed by padding.
        """
        pending = collection(self._build_features(collection, ids, given, empty_ids))

        def get_values() -> dict[str, Tensor]:
            output = _wait(pending[0] if self.is_managed else pending)
            if not self.is_pooled:
                return {name: feature.values() for name, feature in output.items()}
            values = output.to_dict()
            return values | {
                table.features[keys[0]]: torch.cat([values[table.features[key]] for key in keys])
                for tables, keys in self.channels
                for table in tables
            }

        return get_values

    def _build_features(
        self,
        collection: Any,
        ids: Sequence[Tensor],
        given: Mapping[str, Feature],
        empty_ids: Tensor,
    ) -> KeyedJaggedTensor:
        device = empty_ids.device
        values = dict.fromkeys(self.keys, empty_ids) | {k: f.values for k, f in given.items()}
        pairs = list(zip(self.channels, ids, strict=True))
        if self.is_pooled:
            # Each ID is a bag, and every key must have the same number of bags.
            required = [(v.shape[0] + len(c.keys) - 1) // len(c.keys) for c, v in pairs]
            required += [feature.lengths.shape[0] for feature in given.values()]
            stride = _get_stride(collection, required, device)
            for channel, channel_ids in pairs:
                for index, key in enumerate(channel.keys):
                    values[key] = channel_ids[index * stride : (index + 1) * stride]
        else:
            stride = 1 if device.type == "cpu" else _CUDA_BAG_COUNT
            values |= {channel.keys[0]: channel_ids for channel, channel_ids in pairs}

        dtype = self.message_dtype if get_world_size(collection) > 1 else torch.int64
        counts = [part.shape[0] for part in values.values()]
        lengths = torch.tensor(counts).to(device, non_blocking=True)[:, None]
        if self.is_pooled:
            lengths = torch.arange(stride, device=device) < lengths
        elif stride > 1:
            lengths = (torch.arange(stride, device=device) + lengths) // stride
        if self.is_pooled and given:
            stacked = torch.stack([feature.lengths for feature in given.values()])
            padded = zip(given, F.pad(stacked, (0, stride - stacked.shape[1])), strict=True)
            by_key = dict(zip(self.keys, lengths.long(), strict=True)) | dict(padded)
            lengths = torch.stack(list(by_key.values()))
        return (EncoderFeatures if is_sharded(collection) else KeyedJaggedTensor)(
            self.keys,
            torch.cat(list(values.values())).to(dtype),
            lengths=lengths.flatten().to(dtype),
            stride=stride,
            length_per_key=counts,
        )

    def _read_rows(self, values: Tensor, ids: Tensor) -> Tensor:
        rows = values.narrow(0, 0, ids.shape[0]) if self.is_pooled else values
        return rows * (ids >= 0)[:, None] if self.allows_missing else rows

    def _remove_missing(self, feature: Feature) -> Feature:
        if not self.is_pooled:
            return Feature(feature.values.clamp(min=0), feature.lengths)
        is_valid = feature.values >= 0
        lengths = jagged.to_offsets(is_valid)[jagged.to_offsets(feature.lengths)].diff()
        return Feature(feature.values[is_valid], lengths)

    def _read_other(
        self, values: Tensor, table: TableSpec, given: Feature, valid: Feature
    ) -> Tensor:
        if not self.is_pooled:
            return values * (given.values >= 0)[:, None] if self.allows_missing else values
        values = values.narrow(0, 0, given.lengths.shape[0])
        if self.allows_missing and table.pooling == "mean":
            return values * (valid.lengths / given.lengths.clamp(min=1))[:, None]
        return values


def _assign_channels(
    spec: CollectionSpec, sequence_features: Mapping[str, frozenset[str]], reserved: list[str]
) -> list[Channel]:
    groups: dict[frozenset[str], list[TableSpec]] = {}
    for table in spec.tables:
        if table.name in sequence_features:
            groups.setdefault(sequence_features[table.name], []).append(table)
    channels = []
    for features, tables in groups.items():
        # A key's IDs reach every table that it indexes, so they must be in range for all of those.
        keys = tuple(
            key
            for key in tables[0].features
            if key in features and key not in reserved
            if all(features <= other for other in groups if key in other)
        )
        if not keys:
            raise ValueError(
                f"Table {tables[0].name!r} shares all of {sorted(features)} with tables that use "
                "them differently. Give it a history or target feature of its own."
            )
        channels.append(Channel(tuple(tables), keys))
    return channels


def _get_stride(collection: Any, required: list[int], device: torch.device) -> int:
    stride = max([1, *required])
    if device.type == "cpu" and get_world_size(collection) > 1:
        plan = compat.get_embedding_module(collection).module_sharding_plan
        if any(sharding.sharding_type == "row_wise" for sharding in plan.values()):
            # Gloo's reduce-scatter needs the same number of bags on every rank.
            maximum = torch.tensor(stride)
            env = compat.get_sharding_env(collection)
            group = getattr(env, "sharding_pg", env.process_group)
            dist.all_reduce(maximum, dist.ReduceOp.MAX, group)
            stride = int(maximum)
    return stride


@contextmanager
def _suspend_id_tracking(collection: Any) -> Iterator[None]:
    """Keeps a managed-collision module from counting, admitting or evicting IDs."""
    remapper = compat.get_id_remapper(collection)
    if remapper is None or not remapper.training:
        yield
        return
    remapper.eval()
    try:
        yield
    finally:
        remapper.train()


def _reject_second_step(collection: Any, outputs: Iterable[Tensor]) -> None:
    """Makes a backward pass raise before it updates the tables of ``collection`` a second time."""
    trainable = [output for output in outputs if output.requires_grad]
    if not (trainable and compat.has_optimizer_state(collection)):
        return

    def check_backward_pass(_: Tensor) -> None:
        if _BACKWARD_PASS_IDS.get(collection) == compat.get_backward_pass_id():
            raise RuntimeError(
                "The encoder was called twice for one backward pass, so its fused optimizer would "
                "take two steps. Pass all requests and candidates in one call."
            )
        _BACKWARD_PASS_IDS[collection] = compat.get_backward_pass_id()

    torch.autograd.graph.register_multi_grad_hook(trainable, check_backward_pass, mode="any")


def _wait(output: Any) -> Any:
    return output.wait() if isinstance(output, Awaitable) else output
