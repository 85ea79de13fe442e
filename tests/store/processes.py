"""Commands in real processes, forked from one that has imported their libraries and run nothing."""

import gc
import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import torch

from calmos_cache.backbones.encoder import PackedEncoder
from calmos_cache.cli import main
from calmos_cache.extraction import encode as encode_module
from calmos_cache.store import writer

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "transformers.models.wav2vec2.modeling_wav2vec2"])


class CommandProcess:
    """It encodes one clip at a time, so that no value depends on its batch, and writes small shards."""

    def __init__(self, *arguments, **options):
        self._output, start_event = tempfile.NamedTemporaryFile(), _CONTEXT.Event()  # noqa: SIM115
        task = list(map(str, arguments)), self._output.name, dict(os.environ), start_event
        self.process = _CONTEXT.Process(target=_run_command, args=task, kwargs=options, daemon=True)
        self.process.start()
        assert start_event.wait(120)

    def wait_for_exit(self):
        """Return the exit status and the output."""
        self.process.join(120)
        self.process.kill()
        with self._output:
            return self.process.exitcode, Path(self._output.name).read_text()

    def wait_for_success(self):
        status, output = self.wait_for_exit()
        assert status == 0, output
        return output


def _run_command(
    arguments,
    output,
    environment,
    start_event,
    max_file_bytes=None,
    signal_at=None,
    delay_seconds=0,
    shard_seconds=None,
):
    """`signal_at` is a signal and the number of clips to encode before it. Each takes `delay_seconds`."""
    with Path(output).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    encode, clip_counter = PackedEncoder.encode, itertools.count()

    def encode_with_delay(self, waves):
        if signal_at and next(clip_counter) == signal_at[1]:
            os.kill(os.getpid(), signal_at[0])
        time.sleep(delay_seconds)
        return encode(self, waves)

    gc.freeze()  # or a collection would copy every page shared with the parent
    torch.set_num_threads(1)
    PackedEncoder.encode, encode_module.BATCH_FRAME_LIMITS["cpu"] = encode_with_delay, 1
    if shard_seconds:
        writer.SHARD_SECONDS = shard_seconds
    else:
        writer.SHARD_BYTES = 3000
    start_event.set()
    main(arguments)
