import sys

from benchmarks.gpu.table import main

sys.exit(main())
