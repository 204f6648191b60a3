"""`python -m search` is the `neurofold` command."""

from search.cli import main

raise SystemExit(main())
