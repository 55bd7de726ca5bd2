"""`python -m hipjax` is the `hipjax` command."""

import sys

from hipjax.cli import main

if __name__ == "__main__":
    sys.exit(main())
