import sys

from workload.command_line import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
