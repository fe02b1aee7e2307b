import sys

from uncann.cli import main

sys.exit(main())
