"""`python -m sparsetable`."""

import sys

from sparsetable.cli import main

if __name__ == "__main__":
    sys.exit(main())
