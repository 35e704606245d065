"""Keeping data-dependent code out of FX traces."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn


def trace_as_leaf[Forward: Callable[..., Any]](forward: Forward) -> Forward:
    """Makes an FX trace record a module's call as one node.

    ``TrainPipelineSparseDist`` traces into every module that has a sharded child, and offers no
    way to opt out.
    """

    @functools.wraps(forward)
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        values: list[Any] = []
        torch.fx.node.map_aggregate((args, kwargs), values.append)
        for value in values:
            if isinstance(value, torch.fx.Proxy):
                tracer: Any = value.tracer
                return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        return forward(self, *args, **kwargs)

    return cast(Forward, call)
