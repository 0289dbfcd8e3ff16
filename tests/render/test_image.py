"""What can be told of launch/Dockerfile without a container engine."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from baton.graph.spec.loader import find_graph, read_graph
from tests.support.processes import ROOT

DOCKERFILE = (ROOT / "launch/Dockerfile").read_text()
SCRIPT = ROOT / "launch/prepare-trtllm-image.sh"
CONSTRAINTS = (ROOT / "constraints-trtllm.txt").read_text()
HPCX_DEFAULTS = "hwloc_base_binding_policy = core\nbtl = self\npml = ucx\n"
OWN_TORCH = "2.14.0a0+0123abc.nv26.8"


def test_the_files_that_it_copies_make_a_wheel_with_its_commands(tmp_path):
    allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for line in re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.MULTILINE):
        for name in line.split():
            assert name in allowed
            (tmp_path / name).parent.mkdir(exist_ok=True)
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


def test_its_base_is_the_release_that_the_constraints_pin():
    [tag] = re.findall(r"^ARG TRTLLM_IMAGE=.*:(.+)", DOCKERFILE, re.MULTILINE)
    assert f"tensorrt-llm=={tag}" in CONSTRAINTS.splitlines()
    installs = re.findall(r"pip install (.*'?\.(?:\[\w+\]')?)(?: \\)?$", DOCKERFILE, re.MULTILINE)
    assert len(installs) == 2 and all("--requirement requirements.txt" in i for i in installs)


class Image:
    """The parts of NVIDIA's image that the script works on, under one folder."""

    def __init__(self, root, release="1.3.0rc29", mpis=("ompi", "ompi4")):
        self.root = root
        venv.create(root / "usr", symlinks=True)
        self.python = root / "usr/bin/python3"
        [self.packages] = root.glob("usr/lib/python3*/site-packages")
        for name in mpis:
            self.write(f"opt/hpcx/{name}/etc/openmpi-mca-params.conf", HPCX_DEFAULTS)
        self.write("etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf\n")
        self.write("etc/ld.so.conf.d/hpcx.conf", "/opt/hpcx/ucx/lib\n")
        self.write("opt/nvidia/nvda_nixl/lib/python3/dist-packages/nixl_cu13.py", "BUILD = 'own'")
        self.write("usr/local/cuda/bin/ptxas", "CUDA's")
        self.write(self.packages / "nixl_cu13.py", "BUILD = 'PyPI'")
        self.write(self.packages / "triton/backends/nvidia/bin/nvdisasm", "Triton's")
        self.write("opt/baton/constraints-trtllm.txt", CONSTRAINTS)
        for name, version in {"torch": OWN_TORCH, "tensorrt_llm": release}.items():
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            self.write(self.packages / f"{name}-{version}.dist-info/METADATA", metadata)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def prepare(self):
        path = f"{self.python.parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
        subprocess.run([SCRIPT, self.root], env={"PATH": path}, check=True)

    def pip_install(self, *requirements):
        """What pip would do, if the index had a newer PyTorch and an llguidance."""
        for name, version in ("torch", "3.0"), ("llguidance", "0.7.29"), ("llguidance", "1.9"):
            with zipfile.ZipFile(self.root / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
                metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
                wheel.writestr(f"{name}-{version}.dist-info/METADATA", metadata)
                wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        pip = [sys.executable, "-m", "pip", "--python", self.python, "--isolated", "install"]
        options = ["--dry-run", "--no-index", "--find-links", self.root, "-r", "requirements.txt"]
        command = [*pip, *options, *requirements]
        return subprocess.run(command, cwd=self.root / "opt/baton", capture_output=True, text=True)


def test_libraries_and_bindings_are_found_with_no_shell_and_no_variable(tmp_path):
    image = Image(tmp_path)
    [library] = set(re.findall(r"/\S+/libm\.so\.6", Path("/proc/self/maps").read_text()))
    for folder in ("opt/hpcx/ucx/lib", "usr/local/ucx/lib", "opt/nvidia/nvda_nixl/lib64"):
        (tmp_path / folder).mkdir(parents=True)
        shutil.copy(library, tmp_path / folder)
    image.prepare()

    cache = subprocess.check_output(["/sbin/ldconfig", "-r", tmp_path, "-p"], text=True)
    folders = re.findall(r"=> (.+)/libm", cache)
    assert folders == ["/opt/nvidia/nvda_nixl/lib64", "/usr/local/ucx/lib", "/opt/hpcx/ucx/lib"]
    program = [image.python, "-c", "import nixl_cu13; print(nixl_cu13.BUILD)"]
    assert subprocess.check_output(program, env={}, text=True) == "own\n"
    tools = image.packages / "triton/backends/nvidia/bin"
    assert [(tools / name).read_text() for name in ("ptxas", "nvdisasm")] == ["CUDA's", "Triton's"]


@pytest.mark.parametrize("mpis", [("ompi", "ompi4"), ("ompi",)])
def test_it_runs_on_open_mpi_4_where_it_can_with_no_binding_to_a_core(tmp_path, mpis):
    Image(tmp_path, mpis=mpis).prepare()
    chosen = f"opt/hpcx/{mpis[-1] if platform.machine() == 'x86_64' else 'ompi'}"
    assert str((tmp_path / "opt/baton/mpi").readlink()) == f"/{chosen}"
    settings = (tmp_path / chosen / "etc/openmpi-mca-params.conf").read_text()
    more = "\nrmaps_base_oversubscribe = 1\n" if chosen.endswith("4") else ""
    assert settings == "hwloc_base_binding_policy = none\npml = ucx\n" + more
    for variable in ("PATH=/opt/baton/mpi/bin:", "LD_LIBRARY_PATH=/opt/baton/mpi/lib:"):
        assert f" {variable}" in DOCKERFILE
    assert " OPAL_PREFIX=/opt/baton/mpi" in DOCKERFILE


@pytest.mark.parametrize(("release", "llguidance"), [("1.3.0rc29", "0.7.29"), ("1.4.0", "1.9")])
@pytest.mark.slow
def test_pip_keeps_the_images_own_torch_and_tensorrt_llm(tmp_path, release, llguidance):
    image = Image(tmp_path, release)
    image.prepare()
    fitting = image.pip_install("torch>=2.9", "llguidance")
    assert f"Would install llguidance-{llguidance}\n" in fitting.stdout, fitting.stderr
    assert "ResolutionImpossible" in image.pip_install("torch>=3").stderr
