"""The torchx component ``torchrec_ext.train``.

torchx imports this module for every command, so it loads nothing heavy. torchx also reads the
signature from the source, and doesn't support ``X | None``.
"""

import ast
import re
import shlex
import socket
import sys
import typing
from dataclasses import dataclass

import torchx
from torchx import specs
from torchx.util import types as torchx_types

from torchrec_ext.distributed.timeouts import SHUTDOWN_TIMEOUT, SHUTDOWN_TIMEOUT_VARIABLE
from torchrec_ext.errors import UserError

# torchx 0.7.0 predates Python 3.14. It imports this module before it runs any registered component.
if sys.version_info >= (3, 14):
    # Its linter tests `isinstance(node, ast.Str)`, a removed class. An empty tuple matches no node.
    vars(ast).setdefault("Str", ())
    # typing_inspect no longer recognizes `Optional`, which breaks the options of `dist.ddp`.
    torchx_types.typing_inspect = typing

_CORES_PER_RANK = 2
_MEMORY_MB_PER_RANK = 8192
_CONTAINER_SCHEDULERS = ("aws_", "docker", "gcp_", "kubernetes")


def train(
    config: str,
    out: str,
    *overrides: str,
    j: str = "1x2",
    gpu: int = 0,
    image: str = "",
    max_retries: int = 0,
    plan: str = "",
    resume: bool = False,
    init_from: str = "",
    cpu: int = 0,
    memMB: int = 0,
    h: str = "",
    mounts: str = "",
    port: int = 0,
    shutdown_timeout: int = SHUTDOWN_TIMEOUT,
    name: str = "torchrec-ext",
) -> specs.AppDef:
    """Trains a torchrec-ext config on one node or several.

    Args:
        config: the config file
        out: the run directory, which every node must reach
        overrides: config settings, as KEY=VALUE
        j: NODESxRANKS, such as 8x8, or the ranks of one node
        gpu: GPUs per node
        image: a container image that has torchrec-ext, which container schedulers require
        max_retries: how often a failed job is started again, from its last checkpoint
        plan: a sharding plan file to use
        resume: whether to continue a run that another job began (True or False)
        init_from: a run to continue on the rows that it didn't train on
        cpu: cores per node, by default 2 per rank
        memMB: memory per node in MB, by default 8192 per rank
        h: a named torchx resource, in place of cpu, gpu and memMB
        mounts: volumes, as for dist.ddp, such as type=volume,src=runs,dst=/runs
        port: the port of the rendezvous between nodes, by default one that is free here
        shutdown_timeout: seconds that ranks have to save a checkpoint after SIGTERM
        name: the job's name
    """
    match = re.fullmatch(r"(?:([1-9]\d*)x)?([1-9]\d*)", j)
    if match is None:
        raise UserError(f"-j takes NODESxRANKS, such as 1x2, not {j!r}.")
    nodes, ranks = int(match[1] or 1), int(match[2])
    if invalid := [override for override in overrides if not re.match(r"[^-=][^=]*=", override)]:
        raise UserError(f"Overrides are KEY=VALUE and come after all options, but got {invalid}.")
    if shutdown_timeout < 0:
        raise UserError(f"--shutdown_timeout must be non-negative; got {shutdown_timeout}.")
    resource = specs.resource(
        cpu=cpu or _CORES_PER_RANK * ranks,
        gpu=gpu,
        memMB=memMB or _MEMORY_MB_PER_RANK * ranks,
        h=h or None,
    )
    if 0 < resource.gpu < ranks:
        raise UserError(f"{ranks} ranks on a node need {ranks} GPUs, not {resource.gpu}.")

    arguments = ["train", config, "--out", out]
    arguments += ["--plan", plan] if plan else []
    arguments += ["--resume"] if resume else []
    arguments += ["--init-from", init_from] if init_from else []
    if nodes == 1:
        rendezvous = "--rdzv-endpoint localhost:0 --local-addr localhost"
    else:
        # The macro becomes the name of the variable that holds the first node's address.
        rendezvous = f'--rdzv-endpoint "$${{{specs.macros.rank0_env}}}:{port or _find_free_port()}"'
    command = [
        f"exec {_quote_for_bash('python' if image else sys.executable)}",
        "-m torchrec_ext.distributed.launcher",
        f'--rdzv-backend c10d --rdzv-id "$TORCHREC_EXT_JOB" {rendezvous}',
        f"--nnodes {nodes} --nproc-per-node {ranks} -m torchrec_ext",
        # torchrun fills in templates of its own, where $$ is a dollar sign.
        *(_quote_for_bash(argument.replace("$", "$$")) for argument in (*arguments, *overrides)),
    ]
    # torchx's local schedulers never retry, so there torchrun does.
    retries = f"[[ $TORCHX_JOB_ID == local_* ]] && export PET_MAX_RESTARTS={max_retries}"
    env = {
        "TORCHREC_EXT_JOB": specs.macros.app_id,
        SHUTDOWN_TIMEOUT_VARIABLE: str(shutdown_timeout),
    }
    if image:
        # A retry gets a new container, so a store in the default cache would be built again.
        env["TORCHREC_EXT_EPHEMERAL_HOME"] = "1"
    role = _TrainRole(
        name="train",
        image=image or torchx.IMAGE,
        entrypoint="bash",
        args=["-c", f"{retries}; {' '.join(command)}"],
        env=env,
        num_replicas=nodes,
        max_retries=max_retries,
        resource=resource,
        mounts=specs.parse_mounts(mounts.split(",")) if mounts else [],
        has_image=bool(image),
    )
    return specs.AppDef(name=name, roles=[role])


@dataclass
class _TrainRole(specs.Role):
    """Applies the settings that depend on the scheduler, which a component isn't told."""

    has_image: bool = False

    def pre_proc(self, scheduler: str, dryrun_info: specs.AppDryRunInfo) -> specs.AppDryRunInfo:
        """torchx calls this with the scheduler's request, before it submits or prints it."""
        if scheduler.startswith(_CONTAINER_SCHEDULERS) and not self.has_image:
            raise UserError(
                f"The {scheduler} scheduler runs containers, which don't have {sys.executable}. "
                "Pass --image with an image whose `python` has torchrec-ext."
            )
        if scheduler == "kubernetes":
            grace_period = int(self.env[SHUTDOWN_TIMEOUT_VARIABLE])
            for task in dryrun_info.request.resource["spec"]["tasks"]:
                task["template"].spec.termination_grace_period_seconds = grace_period
        return dryrun_info


def _quote_for_bash(text: str) -> str:
    """Quotes text for bash without any of its dollar signs, which every scheduler would expand."""
    return shlex.quote(text).replace("$", r"'$'\x24''")


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        return probe.getsockname()[1]
