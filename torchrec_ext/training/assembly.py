"""From a config to a planned, sharded ranker and its optimizer."""

from functools import partial
from pathlib import Path

import torch
import torchrec.optim
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from torchrec_ext._torchrec_compat import apply_optimizer_in_backward
from torchrec_ext.batch import Schema
from torchrec_ext.config.run import Config
from torchrec_ext.config.train import TrainConfig
from torchrec_ext.data.declared_schema import build_declared_schema
from torchrec_ext.distributed.host_memory import get_host_memory_limit
from torchrec_ext.distributed.plan_files import load_plan
from torchrec_ext.distributed.planning import check_host_memory, make_plan
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.distributed.tables import find_tables
from torchrec_ext.errors import UserError
from torchrec_ext.models.lookups import count_lookups_per_candidate
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.training.context import DistributedContext

_TABLE_OPTIMIZERS = {
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": torchrec.optim.RowWiseAdagrad,
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
}


def build_meta_ranker(config: Config, schema: Schema) -> Ranker:
    """A seeded ranker whose tables are on the meta device, marked with their fused optimizer."""
    torch.manual_seed(config.train.seed)
    try:
        ranker = Ranker(config, schema, torch.device("meta"))
    except ValueError as error:
        raise UserError(f"The model can't be built: {error}") from None
    tables = [
        parameter
        for parameter in ranker.parameters()
        if parameter.is_meta and parameter.requires_grad
    ]
    optimizer = _TABLE_OPTIMIZERS[config.train.table_optimizer]
    apply_optimizer_in_backward(optimizer, tables, _get_table_optimizer_options(config.train))
    return ranker


def check_model(config: Config) -> None:
    """Rejects invalid sizes and constraints on unknown tables, without reading any data."""
    ranker = build_meta_ranker(config, build_declared_schema(config))
    tables = sorted(table.name for table in find_tables(ranker).values())
    if unknown := sorted(set(config.sharding) - set(tables)):
        raise UserError(f"sharding names {unknown}, but the model's tables are {tables}.")


def plan_ranker(
    ranker: Ranker,
    config: Config,
    world_size: int,
    local_size: int,
    device_type: str,
    *,
    hbm_gb: float | None = None,
    host_gb: float | None = None,
    reuse: ShardingPlan | None = None,
) -> ShardingPlan:
    """Plans a `build_meta_ranker` with the lookup counts that its data and its interests imply."""
    batch_size = -(-config.train.batch_size // max(world_size, 1))
    lookups = count_lookups_per_candidate(config, ranker.fields.schema, batch_size)
    return make_plan(
        ranker,
        world_size=world_size,
        local_size=local_size,
        device_type=device_type,
        batch_size=batch_size,
        lookups={table.name: lookups[table.name] for table in find_tables(ranker).values()},
        constraints=config.sharding,
        hbm_gb=hbm_gb,
        host_gb=host_gb,
        reuse=reuse,
    )


def load_or_create_plan(
    ranker: Ranker, config: Config, context: DistributedContext, plan_path: Path | None = None
) -> ShardingPlan:
    """Loads the plan at ``plan_path`` unchanged, or else creates one for the job's ranks."""
    ranks = Ranks()
    host_gb = min(ranks.run_and_gather(get_host_memory_limit)) / context.local_size / 2**30
    if plan_path is not None:
        plan = load_plan(
            plan_path,
            ranker,
            world_size=context.world_size,
            device=context.device,
            local_size=context.local_size,
        )
        check_host_memory(plan, ranker, local_size=context.local_size, host_gb=host_gb)
        return plan
    hbm_gb = None
    if context.device.type == "cuda":
        hbm_gb = torch.cuda.get_device_properties(context.device).total_memory / 2**30
    topology = context.world_size, context.local_size, context.device.type
    return ranks.run_on_rank_zero(
        lambda: plan_ranker(ranker, config, *topology, hbm_gb=hbm_gb, host_gb=host_gb)
    )


def shard_ranker(
    ranker: Ranker, plan: ShardingPlan, context: DistributedContext, seed: int
) -> DistributedModelParallel:
    """Allocates the tables, and seeds each rank's generator differently."""
    torch.manual_seed(seed * context.world_size + context.rank + 1)
    model = DistributedModelParallel(
        ranker, device=context.device, plan=plan, init_data_parallel=context.world_size > 1
    )
    return model.to(context.device)


def build_optimizer(
    model: DistributedModelParallel, table_names: set[str], settings: TrainConfig
) -> CombinedOptimizer:
    """Combines AdamW for dense layers with the table optimizer, fused or for replicated tables."""
    dense_parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
    replicas = {name: dense_parameters.pop(name) for name in table_names & set(dense_parameters)}

    adamw = partial(
        torch.optim.AdamW, lr=settings.lr, weight_decay=settings.weight_decay, fused=True
    )
    optimizers = [KeyedOptimizerWrapper(dense_parameters, adamw), model.fused_optimizer]
    if replicas:
        options = _get_table_optimizer_options(settings)
        factory = partial(_TABLE_OPTIMIZERS[settings.table_optimizer], **options)
        optimizers.append(KeyedOptimizerWrapper(replicas, factory))
    return CombinedOptimizer(optimizers)


def _get_table_optimizer_options(settings: TrainConfig) -> dict[str, float]:
    # PyTorch and FBGEMM have different defaults, and replicas must train as shards do.
    epsilon = {} if settings.table_optimizer == "sgd" else {"eps": 1e-8}
    return {"lr": settings.table_lr, **epsilon}
