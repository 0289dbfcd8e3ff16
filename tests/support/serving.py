"""Where the tests that start graphs are, as prefixes of their ids."""

SERVING = (
    "tests/e2e/",
    "tests/chaos/",
    "tests/bench/serving/test_command.py",
    "tests/doctor/test_trtllm_",
    "tests/render/test_pods.py",
    "tests/render/test_slurm.py",
    "tests/render/test_spanning.py",
)
