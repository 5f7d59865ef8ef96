import sys

from ascend_spec.cli import main

if __name__ == "__main__":
    sys.exit(main())
