"""The program's entry point. Settings that apply to the entire process are made here, never in the library."""

import atexit
import os
import sys
from contextlib import suppress

from calmos_cache.cli import main
from calmos_cache.runtime.process import configure_process, reduce_garbage_collection


def run_program() -> None:
    exit_status = 1

    def exit_without_teardown() -> None:
        """Freeing torch's modules object by object would be a third of a short command's time."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # a closed pipe
                stream.flush()
        os._exit(exit_status)

    atexit.register(exit_without_teardown)  # first, so that it runs after every library's exit handler
    reduce_garbage_collection()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    configure_process()
    try:
        main(prog_name="calmos-cache")
    except SystemExit as exit_request:
        exit_status = int(exit_request.code or 0)
        raise


if __name__ == "__main__":
    run_program()
