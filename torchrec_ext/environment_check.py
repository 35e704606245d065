"""Checks that Python, PyTorch, FBGEMM and TorchRec are compatible, without importing them."""

import ctypes
import importlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

Series = tuple[int, ...]
"""A major and a minor version. Patch releases are interchangeable."""

# FBGEMM: (its PyTorch, its newest Python), from
# https://docs.pytorch.org/FBGEMM/general/Releases.html
FBGEMM_COMPATIBILITY: dict[Series, tuple[Series, Series]] = {
    (0, 6): ((2, 2), (3, 12)),
    (0, 7): ((2, 3), (3, 12)),
    (0, 8): ((2, 4), (3, 12)),
    (1, 0): ((2, 5), (3, 12)),
    (1, 1): ((2, 6), (3, 13)),
    (1, 2): ((2, 7), (3, 13)),
    (1, 3): ((2, 8), (3, 13)),
    (1, 4): ((2, 9), (3, 14)),
    (1, 5): ((2, 10), (3, 14)),
    (1, 6): ((2, 11), (3, 14)),
    (1, 7): ((2, 12), (3, 14)),
    (1, 8): ((2, 13), (3, 14)),
    (1, 9): ((2, 14), (3, 14)),
    (1, 10): ((2, 15), (3, 14)),
    (1, 11): ((2, 16), (3, 15)),
}
# Only these are recommended: the table also lists releases that have no published wheels.
DEFAULT_VERSIONS = {"PyTorch": "2.14.1", "FBGEMM": "1.9.0", "TorchRec": "1.9.2"}
INSTALLABLE_VERSIONS = (
    DEFAULT_VERSIONS,
    {"PyTorch": "2.13.0", "FBGEMM": "1.8.0", "TorchRec": "1.8.0"},
    {"PyTorch": "2.12.0", "FBGEMM": "1.7.0", "TorchRec": "1.7.0"},
    {"PyTorch": "2.11.0", "FBGEMM": "1.6.0", "TorchRec": "1.6.1"},
)
DISTRIBUTION_NAMES = {
    "PyTorch": ("torch",),
    "FBGEMM": ("fbgemm-gpu", "fbgemm-gpu-cpu", "fbgemm-gpu-nightly", "fbgemm-gpu-nightly-cpu"),
    "TorchRec": ("torchrec", "torchrec-nightly"),
}
# TorchRec is installed with --no-deps, or it would overwrite FBGEMM's CPU build with the CUDA one.
TORCHREC_REQUIREMENTS = ("pyre-extensions", "tensordict", "torchmetrics==1.0.3", "tqdm")
PYTHON_SERIES: Series = sys.version_info[:2]


@dataclass(frozen=True)
class Wheel:
    """An installed distribution."""

    name: str
    version: str
    distribution: metadata.Distribution

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def series(self) -> Series:
        return _parse_series(self.version)

    @property
    def is_cuda_build(self) -> bool:
        return not re.search(r"-cpu|\+cpu|\+rocm", str(self))


Installed = dict[str, list[Wheel]]
"""The wheels of each package in `DISTRIBUTION_NAMES`, newest first."""


@dataclass(frozen=True)
class EnvironmentReport:
    """The result of `check_environment`. ``str(report)`` is plain text for the user.

    Attributes:
        installed: The wheels of each package.
        has_driver: Whether there is an NVIDIA driver.
        problems: Empty if the environment is compatible.
        commands: Shell commands that, run in order, fix all the problems.
    """

    installed: Installed
    has_driver: bool
    problems: list[str]
    commands: list[str]

    def __str__(self) -> str:
        rows = {
            "Python": _format_series(PYTHON_SERIES),
            **{package: ", ".join(map(str, wheels)) for package, wheels in self.installed.items()},
            "NVIDIA driver": "found" if self.has_driver else "not found",
        }
        lines = [f"{label:<15}{value or 'not installed'}" for label, value in rows.items()]
        lines += ["", *(self.problems or ["No problems found."])]
        if self.commands:
            lines += ["", "To fix this, run:", *(f"  {command}" for command in self.commands)]
        return "\n".join(lines)


def check_environment(*, import_failed: bool = False) -> EnvironmentReport:
    """Checks the wheels on ``sys.path``.

    Args:
        import_failed: Whether importing TorchRec raised. If the metadata shows no cause, the
            report then recommends a reinstallation.
    """
    installed = {package: _find_wheels(*names) for package, names in DISTRIBUTION_NAMES.items()}
    has_driver = has_nvidia_driver()
    missing = [package for package, wheels in installed.items() if not wheels]
    mismatches = _find_version_mismatches(installed)
    conflicts = _find_fbgemm_conflicts(installed, has_driver)
    requirements = [r for r in TORCHREC_REQUIREMENTS if not _find_wheels(r.partition("==")[0])]

    problems = [*(f"{package} is not installed." for package in missing), *mismatches, *conflicts]
    to_install = {*missing, "FBGEMM"} if conflicts else set(missing)
    if requirements and installed["TorchRec"]:
        problems.append(f"TorchRec's requirements are missing: {', '.join(requirements)}.")
    if import_failed and not problems:
        problems.append("The versions don't explain the failure. Reinstalling may fix it.")
        to_install = {"FBGEMM", "TorchRec"}
    if not problems:
        return EnvironmentReport(installed, has_driver, [], [])

    versions = _select_versions(installed)
    pins = {
        package: version
        for package, version in versions.items()
        if package in to_install
        or ((to_install or mismatches) and installed[package][0].series != _parse_series(version))
    }
    compatibility = FBGEMM_COMPATIBILITY.get(_parse_series(versions["FBGEMM"]))
    if compatibility and compatibility[1] < PYTHON_SERIES and (pins or mismatches):
        python = _format_series(compatibility[1])
        problems.append(
            f"FBGEMM {versions['FBGEMM']} has no wheel for Python {_format_series(PYTHON_SERIES)}. "
            f"Use torchrec-ext in the Python {python} environment that these commands create."
        )
        commands = _build_environment_commands(python, has_driver)
    else:
        if "FBGEMM" in missing and "PyTorch" in pins.keys() - missing:
            problems.append(f"No supported FBGEMM wheel matches {installed['PyTorch'][0]}.")
        uv = _find_uv()
        commands = [] if uv or _has_pip() else [[sys.executable, "-m", "ensurepip"]]
        commands += _build_install_commands(
            uv, sys.executable, installed, pins, requirements, has_driver
        )
    return EnvironmentReport(installed, has_driver, problems, [shlex.join(c) for c in commands])


def require_torchrec() -> None:
    """Imports TorchRec.

    Raises:
        ImportError: The import failed. The message gives the cause and the commands that fix it.
    """
    try:
        importlib.import_module("torchrec")
    except Exception as error:  # A mismatched native library raises many exception types.
        report = check_environment(import_failed=True)
        raise ImportError(f"TorchRec can't be imported: {error}\n\n{report}") from error


def has_nvidia_driver() -> bool:
    """Whether the driver library that the CUDA build of FBGEMM links to can be loaded."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def _parse_series(version: str) -> Series:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _format_series(series: Series) -> str:
    return ".".join(map(str, series))


def _find_wheels(*names: str) -> list[Wheel]:
    """Searches only up to the first directory that has any, since it shadows the later ones."""
    for directory in sys.path:
        if wheels := [
            Wheel(name, distribution.version, distribution)
            for name in names
            for distribution in metadata.distributions(name=name, path=[directory])
        ]:
            return sorted(wheels, key=lambda wheel: wheel.series, reverse=True)
    return []


def _get_compatibility(fbgemm: Wheel) -> tuple[Series, Series] | None:
    """None for a nightly, a source build or a release that is newer than the table."""
    return None if "+git" in fbgemm.version else FBGEMM_COMPATIBILITY.get(fbgemm.series)


def _find_version_mismatches(installed: Installed) -> list[str]:
    fbgemm = next(iter(installed["FBGEMM"]), None)
    if fbgemm is None or (compatibility := _get_compatibility(fbgemm)) is None:
        return []
    torch_series, newest_python = compatibility
    requirements = [
        f"PyTorch {_format_series(torch_series)}; found {torch.version}"
        for torch in installed["PyTorch"]
        if torch.series != torch_series
    ]
    # TorchRec shares FBGEMM's version numbers. That is only known up to the default versions.
    newest_known = _parse_series(DEFAULT_VERSIONS["TorchRec"])
    requirements += [
        f"TorchRec {_format_series(fbgemm.series)}; found {torchrec.version}"
        for torchrec in installed["TorchRec"]
        if torchrec.series != fbgemm.series and max(torchrec.series, fbgemm.series) <= newest_known
    ]
    if newest_python < PYTHON_SERIES:
        expected, actual = _format_series(newest_python), _format_series(PYTHON_SERIES)
        requirements.append(f"Python {expected} or older; found {actual}")
    return [f"FBGEMM {fbgemm.version} requires {requirement}." for requirement in requirements]


def _find_fbgemm_conflicts(installed: Installed, has_driver: bool) -> list[str]:
    wheels, conflicts = installed["FBGEMM"], []
    if len(wheels) > 1:
        conflicts.append(f"{' and '.join(map(str, wheels))} overwrite each other's files.")
    for wheel in wheels:
        entry_point = "fbgemm_gpu/__init__.py"
        is_recorded = entry_point in (wheel.distribution.read_text("RECORD") or "")
        if is_recorded and not wheel.distribution.locate_file(entry_point).exists():
            conflicts.append(f"{wheel} has no files. Uninstalling another build deletes them.")
    if any(wheel.is_cuda_build for wheel in wheels):
        if not has_driver:
            conflicts.append("FBGEMM is the CUDA build, and there is no NVIDIA driver.")
        if not all(wheel.is_cuda_build for wheel in installed["PyTorch"]):
            conflicts.append("FBGEMM is the CUDA build, and PyTorch is not.")
    return conflicts


def _select_versions(installed: Installed) -> dict[str, str]:
    """The versions that fix the environment. An empty one means the latest."""
    current = {
        package: wheels[0].version.partition("+")[0] if wheels else ""
        for package, wheels in installed.items()
    }
    for fbgemm in installed["FBGEMM"][:1]:
        # An FBGEMM that is newer than our versions is never downgraded.
        if (compatibility := _get_compatibility(fbgemm)) is None:
            return current
        if fbgemm.series > _parse_series(DEFAULT_VERSIONS["FBGEMM"]):
            return current | {"PyTorch": f"{_format_series(compatibility[0])}.*"}
    # PyTorch is kept if possible: it is the largest download, and other packages depend on it.
    candidates = (
        versions
        for package in installed
        for versions in INSTALLABLE_VERSIONS
        if _parse_series(versions[package]) == _parse_series(current[package])
    )
    return next(candidates, DEFAULT_VERSIONS)


def _has_pip() -> bool:
    return importlib.util.find_spec("pip") is not None


def _find_uv() -> str | None:
    """The uv to use in an environment without pip."""
    if _has_pip():
        return None
    # `make` has a private copy only if the uv on PATH is missing, or too old for pyproject.toml.
    private_copy = str(Path(sys.prefix).parent / ".uv" / "bin" / "uv")
    candidates = private_copy, os.environ.get("UV", ""), "uv"  # `uv run` sets UV.
    return next(filter(None, map(shutil.which, candidates)), None)


def _build_pip_command(uv: str | None, python: str, action: str, *arguments: str) -> list[str]:
    if uv:
        return [uv, "pip", action, "--python", python, *arguments]
    return [python, "-m", "pip", action, *(["-y"] if action == "uninstall" else []), *arguments]


def _build_install_commands(
    uv: str | None,
    python: str,
    installed: Installed,
    pins: dict[str, str],
    requirements: list[str],
    has_driver: bool,
) -> list[list[str]]:
    """Commands that install ``requirements``, and replace the packages in ``pins``."""
    use_cuda = has_driver and ("PyTorch" in pins or installed["PyTorch"][0].is_cuda_build)

    def format_requirement(package: str) -> str:
        name, version = DISTRIBUTION_NAMES[package][0], pins[package]
        if re.match(r"\d{4}\.", version):
            name += "-nightly"
        if package == "FBGEMM" and not use_cuda:
            name += "-cpu"
        return f"{name}=={version}" if version else name

    # Builds with different names own the same files, so installing one doesn't replace another.
    obsolete = [wheel.name for p in pins if p != "PyTorch" for wheel in installed.get(p, [])]
    requirements = [format_requirement(p) for p in pins if p != "TorchRec"] + requirements
    steps = [
        (["uninstall"], obsolete),
        (["install"], requirements),
        (["install", "--no-deps"], [format_requirement(p) for p in pins if p == "TorchRec"]),
    ]
    return [_build_pip_command(uv, python, *step, *names) for step, names in steps if names]


def _build_environment_commands(python_version: str, has_driver: bool) -> list[list[str]]:
    """Commands that create an environment with the default versions and this package."""
    directory = f".venv-{python_version}"
    uv, python = _find_uv(), f"{directory}/bin/python"
    create = (
        [uv, "venv", "--python", python_version]
        if uv
        else [f"python{python_version}", "-m", "venv"]
    )
    requirements = [*TORCHREC_REQUIREMENTS]
    # The package is on no index, so it is reinstalled from its recorded origin (PEP 610).
    for wheel in _find_wheels("torchrec-ext"):
        if origin := json.loads(wheel.distribution.read_text("direct_url.json") or "{}"):
            url, vcs = origin["url"], origin.get("vcs_info")
            editable = ["--editable"] if origin.get("dir_info", {}).get("editable") else []
            requirements += [*editable, f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url]
    install = _build_install_commands(uv, python, {}, DEFAULT_VERSIONS, requirements, has_driver)
    return [[*create, directory], *install]
