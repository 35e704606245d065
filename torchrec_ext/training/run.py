"""The ``train`` command, from the config to the finished run directory."""

from functools import partial
from pathlib import Path
from typing import Any

from torchrec_ext.artifacts import write_json
from torchrec_ext.config.run import Config
from torchrec_ext.data.item_dependence import raise_if_negatives_are_identifiable
from torchrec_ext.data.leakage import raise_if_leaking
from torchrec_ext.data.prepare import StoreSource
from torchrec_ext.data.store import Store
from torchrec_ext.distributed.checkpoints import Checkpoints
from torchrec_ext.distributed.plan_files import save_plan
from torchrec_ext.distributed.planning import describe_plan
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.distributed.shared_directory import find_ranks_without_access
from torchrec_ext.distributed.tables import find_tables
from torchrec_ext.errors import UserError
from torchrec_ext.reporting.console import build_metrics_table
from torchrec_ext.training import assembly, warm_start
from torchrec_ext.training.context import DistributedContext, init_distributed
from torchrec_ext.training.loop import Trainer
from torchrec_ext.training.monitor import Monitor
from torchrec_ext.training.run_directory import Parent, RunDirectory
from torchrec_ext.training.state import TrainState
from torchrec_ext.training.trained_run import load_best_weights, open_store, predict_splits

_METRICS_VERSION = 1


def train(
    config: Config,
    out: Path,
    *,
    plan: Path | None = None,
    resume: bool = False,
    init_from: Path | None = None,
) -> None:
    """Trains as one rank of a job, tests the best checkpoint, and fills the run directory.

    Args:
        init_from: A run to continue, on the rows that it and its ancestors didn't train on.
    """
    run = RunDirectory(out)
    try:
        with init_distributed(config.train) as context:
            assembly.check_model(config)
            config = Ranks().run_on_rank_zero(partial(run.acquire_lock, config, resume))
            _check_directory_is_shared(out)
            config, parent = Ranks().run_on_rank_zero(
                partial(warm_start.resolve_parent, run, config, init_from)
            )
            source = partial(warm_start.create_store_source, parent) if parent else StoreSource
            store = open_store(config, run, context, create_source=source)
            if not Ranks().run_on_rank_zero(run.has_started):
                raise_if_leaking(store.leakage, config.data)
                raise_if_negatives_are_identifiable(store)
            trainer = _create_trainer(config, store, run, plan, parent, context)
            with Monitor(
                context, run.tensorboard, config.train.epochs, trainer.state.step
            ) as monitor:
                state = trainer.fit(monitor)
            best_step = load_best_weights(run, trainer.model)
            results: dict[str, Any] = {"validation": {}, "test": {}}
            calibration = {}
            for name, predictions in predict_splits(trainer.model.module, config, store, context):
                results[name] = Ranks().run_on_rank_zero(
                    partial(predictions.compute_metrics, detailed=True)
                )
                if name == "test":
                    calibration = Ranks().run_on_rank_zero(predictions.compute_calibration_curves)
                    Ranks().run_on_rank_zero(partial(predictions.write_parquet, run.predictions))
            if context.rank == 0:
                _write_results(run, results, calibration, state, best_step, context)
            context.barrier()
    finally:
        run.release_lock()


def _check_directory_is_shared(out: Path) -> None:
    if ranks := find_ranks_without_access(out, Ranks()):
        raise UserError(
            f"--out {out} is not shared: rank(s) {ranks} can't write to rank 0's directory. "
            "It must be on a file system that every node mounts, with write access."
        )


def _create_trainer(
    config: Config,
    store: Store,
    run: RunDirectory,
    plan_file: Path | None,
    parent: Parent | None,
    context: DistributedContext,
) -> Trainer:
    ranker = assembly.build_meta_ranker(config, store.schema)
    plan = assembly.load_or_create_plan(ranker, config, context, plan_file)
    tables = find_tables(ranker)

    def record_start() -> None:
        run.record_start(config, parent)
        save_plan(plan, run.plan, ranker, world_size=context.world_size, overwrite=True)

    Ranks().run_on_rank_zero(record_start)
    context.console.print(describe_plan(plan, ranker, context.world_size))
    table_weights = {name for name, parameter in ranker.named_parameters() if parameter.is_meta}
    model = assembly.shard_ranker(ranker, plan, context, config.train.seed)
    ranker.fields.load_vectors(store.vectors)
    optimizer = assembly.build_optimizer(model, table_weights, config.train)
    checkpoints = Checkpoints(run.checkpoints, config.train.keep_checkpoints)
    if parent and not Ranks().run_on_rank_zero(lambda: checkpoints.latest):
        warm_start.load_parent_checkpoint(parent, model, optimizer, tables)
    return Trainer(model, optimizer, config, store, checkpoints, context)


def _write_results(
    run: RunDirectory,
    results: dict[str, Any],
    calibration: dict[str, Any],
    state: TrainState,
    best_step: int,
    context: DistributedContext,
) -> None:
    # Imported here, so that only the rank that draws waits for Matplotlib.
    from torchrec_ext.reporting.results import write_report

    metrics: dict[str, Any] = {
        "version": _METRICS_VERSION,
        **results,
        "hit_rate": state.compute_mean_hit_rates(),
        "best_step": best_step,
        "steps": state.step,
        "rows_per_second": state.rows / state.seconds,
        "curves": {"validations": state.validations, "hit_rates": state.hit_rates},
    }
    metrics["curves"]["calibration"] = calibration
    write_json(run.metrics, metrics, overwrite=True)
    write_report(run.report, run.metrics, run.plan, run.load_config().data)
    has_metrics = any(results.values())
    context.console.print(
        build_metrics_table(results) if has_metrics else "A final fit has no held-out metrics."
    )
    for name, rate in metrics["hit_rate"].items():
        context.console.print(f"Hit rate of {name} against the exact search: {rate:.4f}")
    context.console.print(f"The run is in {run.path}", soft_wrap=True)
