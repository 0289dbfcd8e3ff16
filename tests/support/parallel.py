"""How pytest-xdist shares the suite among its processes."""

from xdist.scheduler import LoadScopeScheduling

from tests.support.serving import SERVING


class ServingScheduling(LoadScopeScheduling):
    """One process runs the tests that start graphs, in order. Others take the rest by file.

    Two graphs at once would starve each other's deadlines.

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
