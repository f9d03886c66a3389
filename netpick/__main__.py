"""`python -m netpick`."""

from netpick.cli import main

raise SystemExit(main())
