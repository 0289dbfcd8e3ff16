import sys

from baton.gateways.runpod.main import main

if __name__ == "__main__":
    sys.exit(main())
