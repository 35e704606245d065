"""Sending several tensors to each rank in one collective."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def exchange_counts(counts: Tensor, group: dist.ProcessGroup) -> tuple[list[list[int]], ...]:
    """Sends column ``r`` of ``[fields, ranks]`` counts to rank ``r``.

    Returns:
        The sent and the received counts, both by field and then by rank, with one device read.
    """
    outgoing = counts.T.contiguous()
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    return tuple(torch.stack([outgoing, incoming]).transpose(1, 2).tolist())


def exchange_tensors(
    fields: Sequence[tuple[Sequence[Tensor], Sequence[int]]], group: dist.ProcessGroup
) -> list[Tensor]:
    """Returns, for each field, the rows from all ranks in rank order.

    Args:
        fields: Pairs of the tensor to send to each rank, and the rows to receive from each.
    """
    ranks = range(group.size())
    templates = [parts[0] for parts, _ in fields]
    outgoing = [[_to_bytes(parts[rank]) for parts, _ in fields] for rank in ranks]
    row_bytes = [t.element_size() * math.prod(t.shape[1:]) for t in templates]
    sizes = [
        [counts[rank] * size for (_, counts), size in zip(fields, row_bytes, strict=True)]
        for rank in ranks
    ]
    message = torch.cat([part for parts in outgoing for part in parts])
    received = message.new_empty(sum(map(sum, sizes)))
    send_sizes = [sum(map(len, parts)) for parts in outgoing]
    dist.all_to_all_single(received, message, list(map(sum, sizes)), send_sizes, group)
    pieces = received.split([size for rank_sizes in sizes for size in rank_sizes])
    return [
        torch.cat(pieces[index :: len(fields)]).view(t.dtype).view(-1, *t.shape[1:])
        for index, t in enumerate(templates)
    ]


def _to_bytes(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element may have any stride, which `view` would reject.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
