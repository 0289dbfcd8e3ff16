import sys

from baton.bench.engine.command import main

if __name__ == "__main__":
    sys.exit(main())
