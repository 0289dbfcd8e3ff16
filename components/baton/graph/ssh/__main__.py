import sys

from baton.graph.ssh.remote_node import run_node
from baton.runtime.lifecycle import exit_status

if __name__ == "__main__":
    sys.exit(exit_status(run_node))
