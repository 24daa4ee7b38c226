import gc
import os


def main() -> None:
    # Start-up is most of a dry run. Imports make no garbage, and pydantic would search every package for plugins.
    gc.disable()
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    from orchestrator.cli import main as command_line

    gc.freeze()
    gc.enable()
    try:
        command_line.main()
    finally:
        # Spares the last collection, of a process that is about to end.
        gc.freeze()


if __name__ == "__main__":
    main()
