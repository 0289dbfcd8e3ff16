import sys

from baton.worker.main import main

if __name__ == "__main__":  # TensorRT-LLM's MPI ranks import this module again
    sys.exit(main())
