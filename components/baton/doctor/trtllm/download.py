"""Run as a child: fetch a model. A download in a thread could be neither stopped nor timed out."""

import sys

from baton.runtime.hub import model_folder
from baton.runtime.lifecycle import exit_status


def _download() -> None:
    model_folder(sys.argv[1])


if __name__ == "__main__":
    sys.exit(exit_status(_download))
