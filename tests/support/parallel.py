"""How pytest-xdist shares the suite among its processes."""

from xdist.scheduler import LoadScopeScheduling

from tests.support.serving import ANSWERING, CLIENTS, SERVING


class ServingScheduling(LoadScopeScheduling):
    """One process runs the tests that start and stop graphs, in order.

    Two of those at once would starve each other's deadlines. Another process takes the tests that
    need no graph, by file, and then those that only ask for answers. These come in two halves, so
    that the first process can take one if it is done by then.

    `--dist=loadgroup` could do this too, but it appends the group to the id of each test,
    which then no longer selects it.
    """

    def __init__(self, config, log, has_gpu):
        super().__init__(config, log)
        self._has_gpu = has_gpu

    def _split_scope(self, nodeid):
        # An engine on a GPU takes most of its memory, so there all tests take turns.
        if self._has_gpu:
            return "serving"
        if nodeid.startswith(ANSWERING):
            return "clients" if nodeid.startswith(CLIENTS) else "answering"
        return "serving" if nodeid.startswith(SERVING) else nodeid.partition("::")[0]

    def _assign_work_unit(self, node):
        # Shared graphs last until their process ends, so it should have nothing else left to do.
        for scope in ("answering", "clients"):
            if scope in self.workqueue:
                self.workqueue.move_to_end(scope)
        super()._assign_work_unit(node)
