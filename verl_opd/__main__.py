"""`python -m verl_opd` is the `verl-opd` command, for an environment whose scripts are not on the path."""

import sys

from verl_opd.cli.main import main

sys.exit(main())
