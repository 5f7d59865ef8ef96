import sys

from ascend_spec.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
