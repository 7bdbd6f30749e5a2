"""`python -m unshard.tools`, for launchers such as torchrun."""

import sys

from unshard.tools.cli import main

sys.exit(main())
