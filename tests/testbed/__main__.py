"""`python -m tests.testbed up|down`: the test cluster, for use by hand."""

import argparse
import shlex
import sys

from tests.testbed import bed, images, index, layout, tools
from tests.testbed.commands import BedError, CommandError, UnavailableError


def _print_exports():
    print(f"export KUBECONFIG={layout.KUBECONFIG}")
    print(f'export PATH="$PATH":{shlex.quote(str(tools.BIN))}')
    print(f"export TESTBED_WORKLOAD_IMAGE={images.WORKLOAD}")
    print(f"export TESTBED_STOCK_IMAGE={images.STOCK}")
    print(f"export TESTBED_INDEX_URL={index.URL}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.testbed", description="A real Kubernetes on this machine.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("up", help="start the cluster, or refresh its images, and print the variables to export")
    commands.add_parser("down", help="stop the cluster and remove all of it but the cache")
    try:
        if parser.parse_args().command == "up":
            bed.up()
            _print_exports()
        else:
            bed.down()
    except (BedError, CommandError, UnavailableError) as error:
        sys.exit(f"testbed: {error}")


if __name__ == "__main__":
    main()
