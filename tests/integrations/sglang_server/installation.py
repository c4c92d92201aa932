"""Where the servers find ep_comm and the check's plugin."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.integrations.sglang_server import plugin

ROOT = Path(__file__).parents[3]
_LOCATE = """
import importlib.metadata, importlib.util
importlib.metadata.distribution("ep_comm")
print(importlib.util.find_spec("ep_comm").origin)
"""


def prepare(folder):
    """The PYTHONPATH for servers that run in `folder`, and their ep_comm: the installed one, or else the checkout."""
    paths = [folder, *(Path(path).absolute() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    found = subprocess.run([sys.executable, "-c", _LOCATE], cwd=folder, env=environment, capture_output=True, text=True)
    if found.returncode:
        paths += [ROOT, ROOT / "kernels"]
        groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
        source = f"the checkout in {ROOT}, since none is installed"
    else:
        groups, source = {}, f"installed in {Path(found.stdout.strip()).parent}"

    shutil.copy(plugin.__file__, folder / "server_check.py")
    groups.setdefault("sglang.srt.plugins", {})["server_check"] = "server_check:register"
    lines = [line for group, points in groups.items() for line in (f"[{group}]", *map(" = ".join, points.items()))]
    metadata = folder / "server_check-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: server_check\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    return os.pathsep.join(map(str, paths)), source
