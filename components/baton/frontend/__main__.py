import sys

from baton.frontend.main import main

sys.exit(main())
