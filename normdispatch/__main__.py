import sys

from normdispatch.cli import main

sys.exit(main())
