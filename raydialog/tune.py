"""`python -m raydialog.tune NAME`, the same as `raydialog tune NAME`."""

import sys

from raydialog.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "tune")
    main()
