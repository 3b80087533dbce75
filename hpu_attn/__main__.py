import sys

from hpu_attn.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
