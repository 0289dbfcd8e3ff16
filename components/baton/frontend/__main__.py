import sys

from baton.frontend.main import main

if __name__ == "__main__":
    sys.exit(main())
