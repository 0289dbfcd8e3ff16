"""The suite's own set-up, tried on small suites that have a copy of its conftest.py."""

import shutil
import textwrap

import pytest

from tests.support.processes import ROOT, run_module
from tests.support.serving import ANSWERING, SERVING

pytestmark = pytest.mark.slow

SET_UP = (
    "pyproject.toml",
    "tests/conftest.py",
    "tests/support/parallel.py",
    "tests/support/serving.py",
)


@pytest.fixture
def run_suite(tmp_path, monkeypatch):
    for name in ("TRITON_INTERPRET", "OMP_NUM_THREADS", "PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(files, *flags):
        for name, text in files.items():
            path = tmp_path / "tests" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
        (tmp_path / "tests/support").mkdir()
        for name in SET_UP:
            shutil.copy(ROOT / name, tmp_path / name)
        result = run_module("pytest", *flags, cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def test_triton_is_interpreted_without_a_gpu_even_if_the_first_module_imports_it(run_suite):
    first = """
        import triton.language as tl
        from triton.runtime.interpreter import InterpretedFunction

        def test_it():
            assert isinstance(tl.zeros, InterpretedFunction)
    """
    run_suite({"test_first.py": first})


def test_no_test_inherits_the_variables_of_an_earlier_one(run_suite):
    first = """
        import os
        import pytest

        @pytest.fixture(scope="module")
        def engine():
            os.environ["OF_MODULE"] = "1"

        def test_change(engine):
            os.environ.update(OF_TEST="1", PYTHONPATH="changed")
            del os.environ["PATH"]

        def test_same_module(engine):
            assert {"PATH", "OF_MODULE", "OF_TEST"} & set(os.environ) == {"PATH", "OF_MODULE"}
            assert os.environ["PYTHONPATH"] != "changed"
    """
    second = """
        import os

        def test_next_module():
            assert "OF_MODULE" not in os.environ
    """
    run_suite({"test_first.py": first, "test_second.py": second})


def test_in_parallel_one_process_runs_the_tests_that_start_graphs_in_order(run_suite, tmp_path):
    module = """
        import os
        import pytest

        @pytest.mark.parametrize("number", range(4))
        def test_it(request, number):
            with open("log", "a") as log:
                threads = os.environ.get("OMP_NUM_THREADS")
                print(request.node.nodeid, os.getpid(), threads, file=log)
    """
    serving = ["chaos/test_a.py", "e2e/test_b.py", "e2e/test_c.py", "render/test_pods.py"]
    others = ["e2e/test_api.py", "e2e/test_parity.py", "graph/test_d.py"]
    run_suite(dict.fromkeys(serving + others, module), "--numprocesses=2", "--all")
    runs = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert {threads for _, _, threads in runs} == {"1"}
    by_file = {name: [run for run in runs if name in run[0]] for name in serving + others}
    pids = {name: {pid for _, pid, _ in each} for name, each in by_file.items()}
    graphs = [run for run in runs if run[0].startswith(tuple(f"tests/{name}" for name in serving))]
    assert [run[:2] for run in graphs] == [
        [f"tests/{name}::test_it[{number}]", graphs[0][1]]
        for name in serving
        for number in range(4)
    ]
    assert pids["graph/test_d.py"].isdisjoint(pids["e2e/test_b.py"])
    assert len(pids["e2e/test_api.py"] | pids["e2e/test_parity.py"]) == 1


def test_each_place_of_the_tests_that_start_graphs_exists():
    ids = [str(path.relative_to(ROOT)) for path in ROOT.glob("tests/**/test_*.py")]
    assert [
        each for each in SERVING + ANSWERING if not any(id.startswith(each) for id in ids)
    ] == []


@pytest.mark.parametrize(
    ("flags", "expected", "is_parallel"),
    [
        ("", "unit shared_graph", True),
        ("-q --all", "unit long own_graph shared_graph", True),
        ("tests/e2e", "own_graph shared_graph", False),
        ("tests/test_a.py::test_long", "long", False),
        ("-k long", "long", False),
        ("--all -k own", "own_graph", False),
        ("-m slow", "long own_graph", False),
    ],
)
def test_slow_tests_run_with_all_or_when_named(run_suite, tmp_path, flags, expected, is_parallel):
    module = """
        import pytest

        @pytest.fixture(autouse=True)
        def log(request):
            with open("log", "a") as log:
                print(request.node.name, hasattr(request.config, "workerinput"), file=log)

        def test_{}(): pass

        @pytest.mark.{}
        def test_{}(): pass
    """
    files = {
        "test_a.py": module.format("unit", "slow", "long"),
        "e2e/test_b.py": module.format("own_graph", "quick", "shared_graph"),
    }
    run_suite(files, "--numprocesses=auto", *flags.split())
    runs = (tmp_path / "log").read_text().splitlines()
    assert sorted(runs) == sorted(f"test_{name} {is_parallel}" for name in expected.split())
