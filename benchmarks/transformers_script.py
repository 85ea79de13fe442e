"""The script that `benchmarks.commands` times beside `extract`: tuned transformers, from process start to exit."""

import argparse
from pathlib import Path

import soundfile
import soxr
import torch

from benchmarks.baselines import TransformersBaseline
from calmos_cache.runtime.capabilities import has_bfloat16
from calmos_cache.runtime.process import configure_process


class ResamplingBaseline(TransformersBaseline):
    def __getitem__(self, paths):
        clips = (soundfile.read(path, dtype="float32") for path in paths)
        inputs, lengths = self.preprocess(
            [x if rate == 16_000 else soxr.resample(x, rate, 16_000) for x, rate in clips]
        )
        return dict(inputs), lengths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model_directory", "audio_directory", "output_directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--device", required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--frames", choices=["all", "none"], default="all")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()

    configure_process()
    dtype = torch.bfloat16 if has_bfloat16(options.device) else torch.float32
    baseline = ResamplingBaseline(options.model_directory, dtype, options.device, options.frames == "none")
    if options.device != "cpu":  # on a CPU, the model uses every core
        baseline.start_loader_workers()
    if options.compile:
        baseline.compile_blocks()
    baseline.extract(list(options.audio_directory.glob("*.wav")), options.batch_size, options.output_directory)


if __name__ == "__main__":
    main()
