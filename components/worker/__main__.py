import sys

from baton.worker.main import main

sys.exit(main())
