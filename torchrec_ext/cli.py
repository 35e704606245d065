"""The ``torchrec-ext`` command. Commands import what they need, so that --help is fast."""

import os
import re
import shlex
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from torchrec_ext import environment_check
from torchrec_ext.cli_process import (
    launch_ranks,
    load_torchrec,
    log_to_stderr,
    pause_garbage_collection,
)
from torchrec_ext.distributed.failures import is_error_printed_by_launcher, reporting_failure
from torchrec_ext.errors import Preempted, UserError
from torchrec_ext.serving.http.settings import ServerSettings

app = typer.Typer(
    help="Train, shard and serve ranking models on TorchRec.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, Argument(metavar="CONFIG", help="A YAML config.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run directory.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, such as train.epochs=2.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace the output even if this command didn't write it.")
]
Model = Annotated[Path, Argument(metavar="RUN_OR_EXPORT", help="A run directory or an export.")]
AllowUnknownIds = Annotated[
    bool, Option("--allow-unknown-ids", help="Score a file with no known user ID or item ID.")
]
EarlierLog = Annotated[
    Path | None, Option("--history", help="The log before --input. By default, the latest run's.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
RankCount = Annotated[
    int, Option("--nproc", min=1, max=256, help="Ranks to start on this machine.")
]


@app.command()
def init(
    events: Annotated[
        Path,
        Argument(
            metavar="EVENTS", help="A CSV or Parquet log, a directory of them, or a quoted glob."
        ),
    ],
    out: Annotated[Path, Option(help="The config to write.")],
    user: Annotated[str | None, Option(metavar="COL", help="The user's ID.")] = None,
    item: Annotated[str | None, Option(metavar="COL", help="The item's ID.")] = None,
    time: Annotated[str | None, Option(metavar="COL", help="The time of the event.")] = None,
    label: Annotated[
        list[str] | None,
        Option(
            metavar="COL",
            help="A 0/1 column to predict. Repeatable. Without it, every row is a positive.",
        ),
    ] = None,
    overrides: Overrides = None,
    request: Annotated[
        str | None,
        Option(metavar="COL", help="The request's ID. By default, detected from the data."),
    ] = None,
    context: Annotated[
        list[str] | None,
        Option(metavar="COL", help="A column that is known before the event. Repeatable."),
    ] = None,
    history: Annotated[
        list[str] | None,
        Option(metavar="COL", help="A column of lists of earlier items' IDs. Repeatable."),
    ] = None,
    numbers: Annotated[
        Literal["buckets", "zscore", "minmax", "log", "log_squared"],
        Option(help="How to encode the numbers of the context."),
    ] = "buckets",
    users: Annotated[Path | None, Option(help="A table with a row for each user.")] = None,
    items: Annotated[Path | None, Option(help="A table with a row for each item.")] = None,
    model: Annotated[
        Literal["twin", "bst", "dmt", "autoint"] | None,
        Option(help="The ranker. By default twin, or autoint if there is no history."),
    ] = None,
    adaf2m2: Annotated[bool, Option("--adaf2m2", help="Add AdaF²M² to it.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file at --out.")] = False,
) -> None:
    """Write a config for your own event log or table."""
    from torchrec_ext.config_generator.command import init

    text = init(
        events,
        out,
        user=user,
        item=item,
        time=time,
        labels=label or (),
        request=request,
        context=context or (),
        histories=history or (),
        numbers=numbers,
        users=users,
        items=items,
        model=model,
        adaf2m2=adaf2m2,
        overrides=overrides or (),
        overwrite=overwrite,
    )
    print(
        f"{text}\nWrote this to {out}. Next: torchrec-ext train {shlex.quote(str(out))} --out RUN"
    )


@app.command()
def train(
    config: ConfigFile,
    out: Annotated[Path, Option(help="The run directory.")],
    overrides: Overrides = None,
    nproc: RankCount = 1,
    plan: Annotated[Path | None, Option(help="A sharding plan to use exactly.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    init_from: Annotated[
        Path | None,
        Option(metavar="RUN", help="A run to continue on the rows that it didn't train on."),
    ] = None,
) -> None:
    """Train a ranker, and test its best checkpoint."""
    from torchrec_ext.config.loading import load_config

    settings = load_config(config, overrides or ())
    launch_ranks(nproc)
    from torchrec_ext.training import run

    run.train(settings, out, plan=plan, resume=resume, init_from=init_from)


@app.command()
def evaluate(
    model: Model,
    overrides: Overrides = None,
    source: Annotated[
        Path | None, Option("--input", help="Labelled rows like the log's; or a glob.")
    ] = None,
    history: EarlierLog = None,
    nproc: RankCount = 1,
    allow_unknown_ids: AllowUnknownIds = False,
    as_json: AsJson = False,
) -> None:
    """Compute metrics on new rows or, without --input, a run's validation and test metrics."""
    if source is None and (history or as_json or (model / "export.json").exists()):
        raise UserError("An export, --history and --json need labelled rows as --input.")
    launch_ranks(nproc)
    if source is None:
        from torchrec_ext.training.trained_run import evaluate

        evaluate(model, overrides or [])
    else:
        _print_metrics([model], source, history, overrides or [], allow_unknown_ids, as_json)


@app.command()
def compare(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="RUN RUN... [KEY=VALUE]...",
            help="Runs or exports, of which the first is the reference, and settings for the runs.",
        ),
    ],
    source: Annotated[
        Path | None, Option("--input", help="Labelled rows. By default, the latest run's log.")
    ] = None,
    history: EarlierLog = None,
    nproc: RankCount = 1,
    allow_unknown_ids: AllowUnknownIds = False,
    as_json: AsJson = False,
) -> None:
    """Compare models on rows that none was trained on, with paired intervals."""
    # A run's directory may be named like a setting, as runs/day=2 is.
    overrides = [
        text for text in arguments if re.match(r"[\w.]+=", text) and not os.access(text, os.F_OK)
    ]
    models = [Path(text) for text in arguments if text not in overrides]
    if len(models) < 2:
        raise UserError(f"compare needs at least two runs or exports; got {len(models)}.")
    launch_ranks(nproc)
    _print_metrics(models, source, history, overrides, allow_unknown_ids, as_json)


@app.command()
def plan(
    config: ConfigFile,
    world_size: Annotated[int, Option(min=1, help="The total number of ranks.")],
    out: Annotated[Path, Option(help="The plan file to write.")],
    overrides: Overrides = None,
    local_size: Annotated[
        int | None, Option(min=1, help="Ranks per machine; by default up to 8.")
    ] = None,
    device: Annotated[
        Literal["cpu", "cuda"] | None, Option(help="By default, as train would choose.")
    ] = None,
    hbm_gb: Annotated[float | None, Option(help="GiB per rank; by default 80 on CUDA.")] = None,
    host_gb: Annotated[
        float | None, Option(help="GiB of host memory per rank for uvm tables; by default 128.")
    ] = None,
    reuse: Annotated[Path | None, Option(help="A plan whose tables stay where they are.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Plan a config's tables for hardware that need not be present."""
    from torchrec_ext.config.loading import load_config

    settings = load_config(config, overrides or ())
    load_torchrec()
    from torchrec_ext.training.offline_plan import write_plan

    write_plan(
        settings, out, world_size, local_size, device, hbm_gb, reuse, host_gb, overwrite=overwrite
    )


@app.command()
def explain(
    run: Run,
    overrides: Overrides = None,
    row: Annotated[
        int | None, Option(min=0, help="The row of predictions.parquet whose history to show.")
    ] = None,
    nproc: RankCount = 1,
) -> None:
    """Add pictures of what the model has learned to a run's report.html."""
    launch_ranks(nproc)
    from torchrec_ext.training.explain import explain

    explain(run, overrides or (), row)


@app.command()
def export(
    run: Run,
    out: Annotated[Path, Option(help="The export directory to create.")],
    overrides: Overrides = None,
    bits: Annotated[int, Option(metavar="32|16|8", help="Bits for each value of a table.")] = 32,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an export at --out.")] = False,
) -> None:
    """Write a run's best weights as a self-contained directory for serving."""
    load_torchrec()
    from torchrec_ext.serving.export import export

    export(run, out, bits, overrides or (), overwrite=overwrite)
    print(f"The export is in {out}")


@app.command()
def predict(
    model: Model,
    source: Annotated[
        Path, Option("--input", help="Rows like the log's, with or without labels; or a glob.")
    ],
    output: Annotated[Path, Option(help="The .parquet or .csv file to write.")],
    overrides: Overrides = None,
    history: Annotated[
        Path | None, Option(help="The log to take histories from. By default, a run's own.")
    ] = None,
    nproc: RankCount = 1,
    overwrite: Overwrite = False,
    allow_unknown_ids: AllowUnknownIds = False,
) -> None:
    """Score every row of a file, in order."""
    launch_ranks(nproc)
    from torchrec_ext.serving.predict import predict

    predict(
        model,
        source,
        output,
        history,
        overrides or (),
        overwrite=overwrite,
        allow_unknown_ids=allow_unknown_ids,
    )


@app.command()
def serve(
    export: Annotated[Path, Argument(metavar="EXPORT", help="An export, or a symlink to one.")],
    port: Annotated[
        int, Option(min=0, max=65535, help="0 selects a free port.")
    ] = ServerSettings.port,
    host: Annotated[
        str, Option(help="The address to bind. The server has no authentication.")
    ] = ServerSettings.host,
    allowed_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A Host header to accept. Repeatable.")
    ] = None,
    device: Annotated[str, Option(metavar="cpu|cuda|cuda:N")] = ServerSettings.device,
    max_body_mb: Annotated[
        int, Option(min=1, help="The largest request body, in MiB.")
    ] = ServerSettings.max_body_mb,
    max_candidates: Annotated[
        int, Option(min=1, help="The most candidates, or the largest k, of a request.")
    ] = ServerSettings.max_candidates,
    reload_interval: Annotated[
        float, Option(help="Seconds between checks for a new export at EXPORT; 0 disables them.")
    ] = ServerSettings.reload_interval,
) -> None:
    """Serve an export over HTTP, and swap to a new one when it is replaced."""
    if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise UserError(
            'serve requires the "serve" extra. In the source directory, run: pip install ".[serve]"'
        )
    settings = ServerSettings(
        host=host,
        port=port,
        allowed_hosts=tuple(allowed_host or ()),
        device=device,
        max_body_mb=max_body_mb,
        max_candidates=max_candidates,
        reload_interval=reload_interval,
    )
    load_torchrec()
    with pause_garbage_collection():
        from torchrec_ext.serving.http.server import Server

    Server(export, settings).run()


@app.command()
def doctor() -> None:
    """Check that Python, PyTorch, FBGEMM, TorchRec and the NVIDIA driver are compatible."""
    report = environment_check.check_environment()
    print(report)
    raise typer.Exit(1 if report.problems else 0)


def main() -> None:
    """Runs the command line. A ``UserError`` is printed without a traceback."""
    try:
        with reporting_failure(), log_to_stderr():
            app(prog_name="torchrec-ext")
    except (UserError, Preempted) as error:
        if isinstance(error, Preempted) or not is_error_printed_by_launcher():
            print(error, file=sys.stderr)
        sys.exit(128 + signal.SIGTERM if isinstance(error, Preempted) else 1)


def _print_metrics(
    models: list[Path],
    source: Path | None,
    history: Path | None,
    overrides: list[str],
    allow_unknown_ids: bool,
    as_json: bool,
) -> None:
    from torchrec_ext.reporting.console import print_evaluation
    from torchrec_ext.serving.evaluation.comparison import evaluate_models

    results = evaluate_models(
        models, source, history, overrides, allow_unknown_ids=allow_unknown_ids
    )
    if results:
        print_evaluation(models, results, as_json)
