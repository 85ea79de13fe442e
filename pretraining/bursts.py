"""Synthetic constraints that teach a linear model where in a clip a defect is.

Ratings constrain only the mean of a clip's frame scores. w2v-BERT normalizes each clip, so a burst of noise changes
every frame, and a model may as well lower the clean ones. A contrast is the mean features of one part of a clip minus
those of the remainder. As a row of the regression, with no offset, it constrains the difference of their scores.
"""

from collections.abc import Sequence

import numpy as np
import torch

from calmos_cache.backbones.encoder import Encoder
from calmos_cache.common.constants import SAMPLE_RATE
from calmos_cache.runtime.devices import use_device
from pretraining.degradations import generate_noise_spectrum

CONTRAST_TARGETS = np.array([-2.5, 0, 0])  # on the scale 1 to 5: the burst, and two parts without it
MIN_CLIP_SECONDS = 2.5


def add_burst(samples: np.ndarray, span: slice, random: np.random.Generator) -> np.ndarray:
    """Return a copy with loud noise in `span`, added to the speech or replacing it."""
    length = span.stop - span.start
    exponent = float(random.choice([0, random.uniform()]))
    noise = np.fft.irfft(generate_noise_spectrum(length, exponent, random), length)
    level = samples.std() * 10 ** (random.uniform(-3, 20) / 20)
    samples = samples.copy()
    samples[span] = random.choice([0, 1, 1]) * samples[span] + noise * level / noise.std()
    return samples


@torch.inference_mode()
def compute_burst_contrasts(encoder: Encoder, waveforms: Sequence[np.ndarray]) -> np.ndarray:
    """Return [clips, CONTRAST_TARGETS, layers, width], for clean float32 clips of at least MIN_CLIP_SECONDS."""
    random, hop_length, contrasts = np.random.default_rng(0), encoder.shape.hop_length, []
    for samples in waveforms:
        length = round(random.uniform(0.6, 1.3) * SAMPLE_RATE)
        start = random.integers(len(samples) - length)
        with use_device(encoder.device):
            _, states = encoder.encode(
                encoder.pack_waveforms([add_burst(samples, slice(start, start + length), random)])
            )
            frames = torch.stack([state.cpu() for state in states], 1).numpy()  # [frames, layers, width]
        burst = slice(start // hop_length, (start + length) // hop_length)
        clean = np.delete(frames, burst, 0)
        first, *_, last = np.array_split(clean, 4)  # these have the leading and trailing pauses
        contrasts.append([part.mean(0) - clean.mean(0) for part in (frames[burst], first, last)])
    return np.array(contrasts)
