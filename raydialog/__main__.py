"""`python -m raydialog`, the same as `raydialog`."""

from raydialog.cli.main import main

main()
