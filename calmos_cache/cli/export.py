"""The command that writes a saved model in another format."""

from typing import Any

import click

import calmos_cache
from calmos_cache.cli import options as shared
from calmos_cache.cli.terminal import format_bytes, print_line


@click.command()
@click.argument("model")
@click.option("--out", required=True, metavar="FILE.onnx", help="Output file.")
@click.option("--backbone", metavar="NAMES", help=shared.WEIGHTS_HELP)
@click.option("--target", metavar="NAME", help="Target of a multi-target model.  [default: its primary target]")
@shared.heads
def export(**options: Any) -> None:
    """Write a saved model as an ONNX graph.

    The graph maps `waveform`, float32 [1, samples] at 16 kHz and of at most 30 s, to `score`. MODEL is as for
    predict, with a method that reads means, not frames. It needs the [onnx] extra.
    """
    paths = calmos_cache.export(**options)
    for path in paths:
        print_line(f"Wrote {path} ({format_bytes(path.stat().st_size)}).")
    print_line("To score a clip with onnxruntime, pass float32 [1, samples] at 16 kHz:")
    print_line(f'onnxruntime.InferenceSession({str(paths[0])!r}).run(["score"], {{"waveform": samples}})')
