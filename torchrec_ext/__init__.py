"""Published ranking models as drop-in TorchRec modules."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchrec_ext.distributed.lookup_estimates import (
        estimate_constraints as estimate_constraints,
    )
    from torchrec_ext.distributed.plan_files import load_plan as load_plan
    from torchrec_ext.distributed.plan_files import save_plan as save_plan
    from torchrec_ext.modules.autoint import AutoInt as AutoInt
    from torchrec_ext.modules.bst import BST as BST
    from torchrec_ext.modules.bst import BSTLayer as BSTLayer
    from torchrec_ext.modules.clustering import cluster_history as cluster_history
    from torchrec_ext.modules.dmt import DMT as DMT
    from torchrec_ext.modules.dmt import DMTLayer as DMTLayer
    from torchrec_ext.modules.encoder import SequenceEncoder as SequenceEncoder
    from torchrec_ext.modules.key_table import KeyTable as KeyTable
    from torchrec_ext.modules.layers.adaf2m2 import AdaF2M2 as AdaF2M2
    from torchrec_ext.modules.layers.mmoe import BiasNetwork as BiasNetwork
    from torchrec_ext.modules.layers.mmoe import MMoE as MMoE
    from torchrec_ext.modules.layers.mmoe import serving_score as serving_score
    from torchrec_ext.modules.search_layers import RecentLayer as RecentLayer
    from torchrec_ext.modules.twin import TWIN as TWIN
    from torchrec_ext.modules.twin import TWINLayer as TWINLayer
    from torchrec_ext.serving.scorer import Scorer as Scorer

# Loaded on first use, so that the command line and the dense layers start without TorchRec.
_MODULE_PATHS = {
    "AdaF2M2": "modules.layers.adaf2m2",
    "AutoInt": "modules.autoint",
    "BST": "modules.bst",
    "BSTLayer": "modules.bst",
    "BiasNetwork": "modules.layers.mmoe",
    "DMT": "modules.dmt",
    "DMTLayer": "modules.dmt",
    "KeyTable": "modules.key_table",
    "MMoE": "modules.layers.mmoe",
    "RecentLayer": "modules.search_layers",
    "Scorer": "serving.scorer",
    "SequenceEncoder": "modules.encoder",
    "TWIN": "modules.twin",
    "TWINLayer": "modules.twin",
    "cluster_history": "modules.clustering",
    "estimate_constraints": "distributed.lookup_estimates",
    "load_plan": "distributed.plan_files",
    "save_plan": "distributed.plan_files",
    "serving_score": "modules.layers.mmoe",
}
__all__ = list(_MODULE_PATHS)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if ".layers." not in _MODULE_PATHS[name]:
        importlib.import_module(f"{__name__}.environment_check").require_torchrec()
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_PATHS[name]}"), name)
