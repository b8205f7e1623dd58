import sys

from anchor_jax.cli import main

sys.exit(main())
