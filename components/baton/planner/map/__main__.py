import sys

from baton.planner.map.command import main

sys.exit(main())
