"""Planning a config for hardware that need not be present."""

from pathlib import Path

import torch

from torchrec_ext.artifacts import check_output_path
from torchrec_ext.config.features import CategoricalFeature, VectorFeature
from torchrec_ext.config.run import Config
from torchrec_ext.config.stored import is_stored_config
from torchrec_ext.data.declared_schema import build_declared_schema
from torchrec_ext.data.prepare import prepare
from torchrec_ext.distributed.plan_files import check_plan_path, load_plan, save_plan
from torchrec_ext.distributed.planning import check_topology, describe_plan
from torchrec_ext.errors import UserError
from torchrec_ext.reporting.console import create_console
from torchrec_ext.training import assembly
from torchrec_ext.training.run_directory import RunDirectory

_RANKS_PER_MACHINE = 8


def write_plan(
    config: Config,
    out: Path,
    world_size: int,
    local_size: int | None,
    device: str | None,
    hbm_gb: float | None,
    reuse: Path | None,
    host_gb: float | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Plans with sizes from ``config.sizes`` or else from the data, and prints the placement."""
    local_size = local_size or min(world_size, _RANKS_PER_MACHINE)
    check_topology(world_size, local_size, hbm_gb, host_gb)
    check_plan_path(out, overwrite)
    run = RunDirectory(out.resolve().parent)
    if out.resolve() == run.plan and is_stored_config(run.config):
        check_output_path(out, overwrite)
    assembly.check_model(config)
    if config.sizes is not None:
        unsized = [
            name
            for _, name, spec in config.data.features.list_entries()
            if isinstance(spec, CategoricalFeature | VectorFeature)
            and not (getattr(spec, "hash", None) or name in config.sizes.rows)
        ]
        if unsized:
            raise UserError(f"sizes.rows needs {unsized} too. Without `sizes`, the data is read.")
        for name, spec in config.data.features.item.items():
            if isinstance(spec, VectorFeature) and spec.length is None:
                raise UserError(f"With `sizes`, data.features.item.{name} needs its length.")
    if device is None:
        has_gpus = config.train.device == "auto" and (hbm_gb or torch.cuda.is_available())
        device = "cuda" if has_gpus or config.train.device == "cuda" else "cpu"
    schema = build_declared_schema(config) if config.sizes else prepare(config.data).schema
    ranker = assembly.build_meta_ranker(config, schema)
    topology = world_size, local_size, device
    reused_plan = None if reuse is None else load_plan(reuse)
    plan = assembly.plan_ranker(
        ranker, config, *topology, hbm_gb=hbm_gb, host_gb=host_gb, reuse=reused_plan
    )
    try:
        save_plan(plan, out, ranker, world_size=world_size, overwrite=overwrite)
    except OSError as error:
        raise UserError(f"Can't write {out}: {error.strerror}.") from None
    console = create_console()
    console.print(describe_plan(plan, ranker, world_size))
    console.print(f"The plan for {world_size} {device} rank(s) is in {out}", soft_wrap=True)
