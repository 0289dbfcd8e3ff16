"""How pytest-xdist shares the suite among its processes."""

from xdist.scheduler import LoadScopeScheduling

# Where the tests that start graphs are. Two graphs at once would starve each other's deadlines.
SERVING = (
    "tests/e2e/",
    "tests/chaos/",
    "tests/bench/serving/test_command.py",
    "tests/doctor/test_trtllm_",
    "tests/render/test_pods.py",
    "tests/render/test_slurm.py",
    "tests/render/test_spanning.py",
)


class ServingScheduling(LoadScopeScheduling):
    """One process runs the tests that start graphs, in order. Others take the rest by file.

    `--dist=loadgroup` could do this too, but it appends the group to the id of each test,
    which then no longer selects it.
    """

    def __init__(self, config, log, has_gpu):
        super().__init__(config, log)
        self._has_gpu = has_gpu

    def _split_scope(self, nodeid):
        # An engine on a GPU takes most of its memory, so there all tests take turns.
        if self._has_gpu or nodeid.startswith(SERVING):
            return "serving"
        return nodeid.partition("::")[0]
