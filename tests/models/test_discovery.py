import subprocess
import sys

from tests.runs import CONFIGS

MODEL_FILE = """
from typing import Literal
from torchrec_ext.models.interests.base import InterestConfig

class NewConfig(InterestConfig):
    kind: Literal["new"]
    depth: int = 3

    def build(self, context): ...
    def estimate_lookups(self, name, workload): ...
"""
PROGRAM = """
import sys
from pathlib import Path
from torchrec_ext.models import interests
interests.__path__.append(sys.argv[1])
from torchrec_ext.config.loading import load_config
config = load_config(Path(sys.argv[2]), ["model.interests.twin.kind=new"])
print(config.model.interests["twin"].depth, {"torch", "torchrec"} & set(sys.modules))
"""


def test_one_file_adds_an_interest_kind_and_configs_load_without_pytorch(tmp_path):
    (tmp_path / "new.py").write_text(MODEL_FILE)
    command = [sys.executable, "-c", PROGRAM, tmp_path, CONFIGS / "simulator" / "twin.yaml"]
    assert subprocess.check_output(command, text=True, timeout=60) == "3 set()\n"
