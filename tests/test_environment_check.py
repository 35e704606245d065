import json
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import fbgemm_gpu
import pytest

from torchrec_ext import environment_check
from torchrec_ext.environment_check import check_environment

REQUIREMENTS = "pyre-extensions tensordict torchmetrics==1.0.3 tqdm"
DEFAULT_WHEELS = f"torch==2.14.1 fbgemm-gpu-cpu==1.9.0 torchrec==1.9.2 {REQUIREMENTS}"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Simulates an environment at tmp_path/.venv, with one directory for each string of wheels."""

    def install(*directories, driver=False, python=(3, 14), pip=True):
        paths = [tmp_path / ".venv" / str(index) for index in range(len(directories))]
        for path, wheels in zip(paths, directories, strict=True):
            for wheel in wheels.split():
                name, _, version = wheel.partition("==")
                info = path / f"{name.replace('-', '_')}-{version or 1}.dist-info"
                info.mkdir(parents=True)
                (info / "METADATA").write_text(f"Name: {name}\nVersion: {version or 1}\n")
        system = {"path": [*map(str, paths)], "prefix": tmp_path / ".venv", "executable": "python"}
        monkeypatch.setattr(environment_check, "sys", SimpleNamespace(**system))
        monkeypatch.setattr(environment_check, "PYTHON_SERIES", python)
        monkeypatch.setattr(environment_check, "has_nvidia_driver", lambda: driver)
        monkeypatch.setattr(environment_check, "_has_pip", lambda: pip)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.delenv("UV", raising=False)
        return paths[0]

    return install


def create_executable(path):
    path.parent.mkdir(parents=True)
    path.touch(0o755)
    return path


@pytest.mark.parametrize(
    ("wheels", "options"),
    [
        ("torch==2.13.1+cpu fbgemm-gpu==1.8.0+cpu torchrec==1.8.0+cpu", {}),
        ("torch==2.14.1 fbgemm-gpu-cpu==1.9.0 torchrec==1.9.2", {"driver": True}),
        ("torch==2.14.0a0+1f2e3d4 fbgemm-gpu==1.9.0 torchrec==1.9.0", {"driver": True}),
        ("torch==2.11.0+cu128 fbgemm-gpu==1.6.0 torchrec==1.6.1", {"driver": True}),
        ("torch==2.16.0 fbgemm-gpu-cpu==1.11.0 torchrec==1.9.2", {"python": (3, 15)}),
        ("torch==2.20.0 fbgemm-gpu-cpu==1.15.0 torchrec==1.9.2", {"python": (3, 16)}),
        ("torch==2.14.1 fbgemm-gpu-cpu==1.15.0 torchrec==1.15.0", {}),
        ("torch==2.16.0 fbgemm-gpu-cpu==1.9.0+git1f2e3d4 torchrec==1.9.2", {"python": (3, 15)}),
        ("torch==2.17.0.dev20270101 fbgemm-gpu-nightly-cpu==2027.1.1 torchrec==1.8.0", {}),
    ],
)
def test_compatible_and_unknown_versions_pass(install, wheels, options):
    install(f"{wheels} {REQUIREMENTS}", **options)
    report = check_environment()
    assert (report.problems, report.commands) == ([], [])
    assert all(wheel.replace("==", " ") in str(report) for wheel in wheels.split())


CPU_REPLACEMENT = "uninstall -y fbgemm-gpu; install fbgemm-gpu-cpu==1.8.0"
BROKEN_ENVIRONMENTS = {
    "empty": (
        "",
        False,
        "PyTorch is not installed",
        "install torch==2.14.1 fbgemm-gpu-cpu==1.9.0; install --no-deps torchrec==1.9.2",
    ),
    "only PyTorch": (
        "torch==2.13.0",
        True,
        "TorchRec is not installed",
        "install fbgemm-gpu==1.8.0; install --no-deps torchrec==1.8.0",
    ),
    "only a PyTorch without an FBGEMM wheel": (
        "torch==2.16.0",
        True,
        "No supported FBGEMM wheel matches torch 2.16.0",
        "install torch==2.14.1 fbgemm-gpu==1.9.0; install --no-deps torchrec==1.9.2",
    ),
    "PyTorch too new": (
        "torch==2.16.0 fbgemm-gpu-cpu==1.9.0 torchrec==1.9.2",
        False,
        "FBGEMM 1.9.0 requires PyTorch 2.14; found 2.16.0",
        "install torch==2.14.1",
    ),
    "PyTorch too old": (
        "torch==2.4.0 fbgemm-gpu==1.8.0 torchrec==1.8.0",
        True,
        "requires PyTorch 2.13; found 2.4.0",
        "install torch==2.13.0",
    ),
    "FBGEMM too old": (
        "torch==2.14.1 fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0",
        False,
        "requires PyTorch 2.13; found 2.14.1",
        "uninstall -y fbgemm-gpu-cpu torchrec; install fbgemm-gpu-cpu==1.9.0; "
        "install --no-deps torchrec==1.9.2",
    ),
    "TorchRec too old": (
        "torch==2.14.1 fbgemm-gpu-cpu==1.9.0 torchrec==1.8.0",
        False,
        "requires TorchRec 1.9; found 1.8.0",
        "uninstall -y torchrec; install --no-deps torchrec==1.9.2",
    ),
    "newer FBGEMM is kept": (
        "torch==2.14.1 fbgemm-gpu-cpu==1.10.0 torchrec==1.9.2",
        False,
        "requires PyTorch 2.15; found 2.14.1",
        "install 'torch==2.15.*'",
    ),
    "unknown FBGEMM keeps its version": (
        "torch==2.14.1 fbgemm-gpu==1.15.0",
        False,
        "no NVIDIA driver",
        "uninstall -y fbgemm-gpu; install fbgemm-gpu-cpu==1.15.0; install --no-deps torchrec",
    ),
    "nightly FBGEMM keeps its version": (
        "torch==2.17.0.dev20270101 fbgemm-gpu-nightly==2027.1.1 torchrec==1.9.2",
        False,
        "no NVIDIA driver",
        "uninstall -y fbgemm-gpu-nightly; install fbgemm-gpu-nightly-cpu==2027.1.1",
    ),
    "no driver": (
        "torch==2.13.0 fbgemm-gpu==1.8.0 torchrec==1.8.0",
        False,
        "no NVIDIA driver",
        CPU_REPLACEMENT,
    ),
    "CPU PyTorch": (
        "torch==2.13.0+cpu fbgemm-gpu==1.8.0 torchrec==1.8.0",
        True,
        "PyTorch is not.",
        CPU_REPLACEMENT,
    ),
    "two FBGEMM builds": (
        "torch==2.13.0 fbgemm-gpu==1.8.0 fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0",
        True,
        "overwrite each other",
        "uninstall -y fbgemm-gpu fbgemm-gpu-cpu; install fbgemm-gpu==1.8.0",
    ),
}


@pytest.mark.parametrize(
    ("wheels", "driver", "problem", "fix"), BROKEN_ENVIRONMENTS.values(), ids=BROKEN_ENVIRONMENTS
)
def test_problem_is_reported_with_its_fix(install, wheels, driver, problem, fix):
    install(f"{wheels} {REQUIREMENTS}", driver=driver)
    report = check_environment()
    assert problem in str(report)
    assert "; ".join(report.commands).replace("python -m pip ", "") == fix


def test_missing_requirements_are_installed(install):
    install("torch==2.10.0 fbgemm-gpu-cpu==1.5.0 torchrec==1.5.1")
    assert check_environment().commands == [f"python -m pip install {REQUIREMENTS}"]


def test_fbgemm_without_files_is_reinstalled(install):
    directory = install(DEFAULT_WHEELS)
    (directory / "fbgemm_gpu_cpu-1.9.0.dist-info/RECORD").write_text("fbgemm_gpu/__init__.py,,\n")
    assert check_environment().commands == [
        "python -m pip uninstall -y fbgemm-gpu-cpu",
        "python -m pip install fbgemm-gpu-cpu==1.9.0",
    ]


def test_shadowed_wheel_is_ignored(install):
    install(DEFAULT_WHEELS, "torch==2.11.0 fbgemm-gpu==1.6.0")
    assert not check_environment().problems


def test_environment_without_pip_uses_uv_or_ensurepip(install, tmp_path, monkeypatch):
    install(DEFAULT_WHEELS.replace("fbgemm-gpu-cpu", "fbgemm-gpu"), pip=False)
    assert check_environment().commands[:2] == [
        "python -m ensurepip",
        "python -m pip uninstall -y fbgemm-gpu",
    ]
    monkeypatch.setenv("UV", str(tmp_path / "caller/uv"))
    for path in ("bin/uv", "caller/uv", ".uv/bin/uv"):  # In order of increasing precedence.
        uv = create_executable(tmp_path / path)
        assert check_environment().commands == [
            f"{uv} pip uninstall --python python fbgemm-gpu",
            f"{uv} pip install --python python fbgemm-gpu-cpu==1.9.0",
        ]


@pytest.mark.parametrize(
    ("pip", "origin", "source"),
    [
        (True, {"url": "file:///a", "dir_info": {"editable": True}}, "--editable file:///a"),
        (
            False,
            {"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "1f"}},
            "git+file:///a@1f",
        ),
    ],
)
def test_unsupported_python_gets_new_environment(install, tmp_path, pip, origin, source):
    directory = install("torch==2.16.0 torchrec-ext", python=(3, 15), pip=pip)
    (directory / "torchrec_ext-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    uv, python = create_executable(tmp_path / "bin/uv"), ".venv-3.14/bin/python"
    create = "python3.14 -m venv" if pip else f"{uv} venv --python 3.14"
    installer = f"{python} -m pip install" if pip else f"{uv} pip install --python {python}"
    report = check_environment()
    assert "no wheel for Python 3.15" in str(report)
    assert report.commands == [
        f"{create} .venv-3.14",
        f"{installer} torch==2.14.1 fbgemm-gpu-cpu==1.9.0 {REQUIREMENTS} {source}",
        f"{installer} --no-deps torchrec==1.9.2",
    ]


def test_fbgemm_on_unsupported_python_is_reported(install):
    install(DEFAULT_WHEELS, python=(3, 15))
    assert "requires Python 3.14 or older; found 3.15" in str(check_environment())


@pytest.mark.parametrize(
    ("fbgemm", "explanation"),
    [("fbgemm-gpu", "no NVIDIA driver"), ("fbgemm-gpu-cpu", "Reinstalling may fix it")],
)
def test_failed_import_is_explained(install, monkeypatch, fbgemm, explanation):
    directory = install(f"torch==2.13.0 {fbgemm}==1.8.0 torchrec==1.8.0 {REQUIREMENTS}")
    (directory / "torchrec.py").write_text("raise OSError('no such library')")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.delitem(sys.modules, "torchrec", raising=False)
    expected = rf"(?s)no such library.*{explanation}.*pip install .*fbgemm-gpu-cpu==1\.8\.0"
    with pytest.raises(ImportError, match=expected):
        environment_check.require_torchrec()


def test_table_agrees_with_installed_fbgemm():
    ours = {
        "{}.{}".format(*fbgemm): "{}.{}".format(*torch)
        for fbgemm, (torch, _) in environment_check.FBGEMM_COMPATIBILITY.items()
    }
    theirs = fbgemm_gpu._fbgemm_torch_compat_table
    assert {key: ours[key] for key in theirs if key >= "0.6"}.items() <= theirs.items()


def test_default_versions_are_those_of_the_cuda_extra():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    pins = [pin.partition("==")[2] for pin in project["optional-dependencies"]["cuda"]]
    assert pins == list(environment_check.DEFAULT_VERSIONS.values())


def test_current_environment_passes_without_importing_torch():
    script = (
        "import sys; from torchrec_ext.environment_check import check_environment; "
        "print(check_environment().problems, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert output == "[] False\n"
