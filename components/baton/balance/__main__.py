import sys

from baton.balance.main import main

if __name__ == "__main__":
    sys.exit(main())
