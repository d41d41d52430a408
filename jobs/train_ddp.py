"""`biggae train` for torchrun: `torchrun --nproc-per-node 2 jobs/train_ddp.py GRAPH -o RUN`"""

import sys

from biggae.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    main()
