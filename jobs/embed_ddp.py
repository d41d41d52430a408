"""`biggae embed` for torchrun: `torchrun --nproc-per-node 2 jobs/embed_ddp.py RUN -o FOLDER`"""

import sys

from biggae.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "embed")
    main()
