"""What can be told of launch/Dockerfile without a container engine."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

from baton.graph.schema import find_graph, read_graph
from tests.support.processes import ROOT

DOCKERFILE = (ROOT / "launch/Dockerfile").read_text()


def test_the_files_that_it_copies_make_a_wheel_with_its_commands(tmp_path):
    allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for line in re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.MULTILINE):
        for name in line.split():
            assert name in allowed
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                ROOT / name, tmp_path / name
            )
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    [wheel] = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = archive.namelist()

    runpod, serve = map(json.loads, re.findall(r"^CMD (.+)", DOCKERFILE, re.MULTILINE))
    assert f"{runpod[2].replace('.', '/')}/__main__.py" in files
    assert f"baton/graph/shipped/{serve[2]}.yaml" in files
    assert "baton/graph/render/job.sh" in files
    assert "--host=0.0.0.0" in read_graph(find_graph(serve[2]), {}, serve[4:]).frontend_argv
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert re.findall(r"\.\[(\w+)\]", DOCKERFILE) == ["runpod"]
    assert "runpod" in extras
