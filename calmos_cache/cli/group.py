"""The command group. Each command imports its libraries when it runs, so that --help is fast."""

import logging
import signal
import sys
from typing import Any

import click

from calmos_cache import __version__
from calmos_cache.cli.cache import ls, pull, push, rm, verify
from calmos_cache.cli.corpora import extract, relabel
from calmos_cache.cli.evaluation import evaluate
from calmos_cache.cli.export import export
from calmos_cache.cli.report import report
from calmos_cache.cli.scoring import compare, predict
from calmos_cache.cli.studies import demo, finetune, probe, run
from calmos_cache.common.errors import CalmosError, escape_message


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(escape_message(record.getMessage()), file=sys.stderr)  # a progress bar replaces sys.stderr


class _CommandGroup(click.Group):
    def invoke(self, context: click.Context) -> Any:
        log, handler = logging.getLogger("calmos_cache"), _StderrHandler()
        previous_level = log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        # Treat a scheduler's SIGTERM as Ctrl-C, so that completed work is saved.
        previous_sigterm_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(context)
        except BrokenPipeError:  # as after `| head`; click exits silently
            raise
        except (CalmosError, OSError) as error:
            raise click.ClickException(escape_message(str(error))) from error
        finally:
            signal.signal(signal.SIGTERM, previous_sigterm_handler)
            log.removeHandler(handler)
            log.setLevel(previous_level)


@click.group(
    cls=_CommandGroup,
    commands=[
        compare,
        demo,
        evaluate,
        export,
        extract,
        finetune,
        ls,
        predict,
        probe,
        pull,
        push,
        relabel,
        report,
        rm,
        run,
        verify,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100},
)
@click.version_option(__version__)
def main() -> None:
    """Encode speech once, then train MOS predictors on every layer from the cache."""
