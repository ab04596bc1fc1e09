"""`python -m trainyard_torch` is `trainyard-run`."""

import sys

from ._launcher import main

sys.exit(main())
