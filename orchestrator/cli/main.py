"""The `orchestrator` command."""

import io
import sys
from typing import Annotated, NoReturn

import typer

from orchestrator.cli import flags, launch, results, runs, schedule
from workload.contract.benchmarks import BENCHMARKS, benchmark_name
from workload.contract.errors import ExitCode, UsageError, nearest
from workload.contract.record import RunError
from workload.contract.record_files import StoreError
from workload.contract.reference import describe_benchmarks, describe_options
from workload.contract.summary import describe_failure, printable
from workload.contract.version import exact_version

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)


def _print_version(asked: bool) -> None:
    if asked:
        print(exact_version())
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Benchmark a GPU cluster. Start with `orchestrator launch --local`, or `orchestrator doctor` on a cluster."""


def benchmarks(name: Annotated[str | None, typer.Argument(help="Show this one's options.")] = None) -> None:
    """List the benchmarks, or one's options and their defaults.

    Example: orchestrator benchmarks checkpoint
    """
    if name is not None and benchmark_name(name) not in BENCHMARKS:
        raise UsageError(f"{name}: unknown benchmark. {nearest(name, BENCHMARKS)}")
    print(describe_options(benchmark_name(name)) if name else describe_benchmarks())


for _command in (launch.launch, launch.doctor):
    app.command(context_settings=flags.LENIENT)(_command)
for _other in (benchmarks, runs.runs, runs.show, runs.logs, runs.attach, runs.cancel, runs.clean):
    app.command()(_other)
for _on_results in (results.compare, results.report, results.export, results.import_):
    app.command(_on_results.__name__.rstrip("_"))(_on_results)
app.add_typer(schedule.app, name="schedule")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="orchestrator")
    except UsageError as error:
        _exit(error.for_terminal(), ExitCode.USAGE)
    except StoreError as error:
        _exit(f"error: {error}", ExitCode.USAGE)
    except RunError as error:
        _exit(describe_failure(error.failure), ExitCode.FAILED)
    except OSError as error:
        _exit(f"error: {error}", ExitCode.FAILED)


def _exit(message: str, code: ExitCode) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(code)
