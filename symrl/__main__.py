"""`python -m symrl`."""

import sys

from symrl.cli import main

if __name__ == "__main__":
    sys.exit(main())
