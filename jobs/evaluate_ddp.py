"""`biggae evaluate` for torchrun: `torchrun --nproc-per-node 2 jobs/evaluate_ddp.py RUN`"""

import sys

from biggae.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "evaluate")
    main()
