import sys

from normdispatch.diagnostics.command_line import main

sys.exit(main())
