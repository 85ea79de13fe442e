"""Scores audio files with Distill-MOS, as a user's script would: python -m benchmarks.distill_mos FILE...

It needs `pip install distillmos`. The package's own command reads audio through torchaudio, which is slower to start.
"""

import sys
from contextlib import redirect_stdout

import soundfile
import soxr
import torch


def load_distill_mos(dtype=torch.float32):
    """Return a function from paths to scores."""
    import distillmos

    with redirect_stdout(None):
        model = distillmos.ConvTransformerSQAModel().eval()

    @torch.inference_mode()
    @torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)
    def score_file(path):
        samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
        return model(torch.from_numpy(soxr.resample(samples.mean(1), sample_rate, 16_000))[None]).item()

    return lambda paths: list(map(score_file, paths))


if __name__ == "__main__":
    print(*load_distill_mos()(sys.argv[1:]), sep="\n")
