import pytest

from torchrec_ext.distributed.host_memory import get_host_memory_limit


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": "4096"}),
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "4096"}),
    ],
)
def test_lowest_cgroup_limit_applies(membership, limits, tmp_path):
    assert get_host_memory_limit(tmp_path) > 4096
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert get_host_memory_limit(tmp_path) == 4096
