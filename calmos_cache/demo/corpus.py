"""A small corpus of synthesized speech with graded degradations. Its scores come from a formula, not from listeners."""

from pathlib import Path

import numpy as np
import polars as pl
import soundfile
from scipy import signal

from calmos_cache.common.constants import SAMPLE_RATE

BACKBONE = "wav2vec2-base-960h"
CORPUS_NAME = "demo-synthetic"

_SPEECH_DIRECTORY = Path(__file__).parent / "speech"
_SEVERITY_RANGES = {"mild": (0.1, 0.35), "medium": (0.35, 0.65), "severe": (0.65, 1.0)}
_HELD_OUT_SPLITS = ["val"] * 3 + ["test"] * 3  # of the last sentences


def _add_noise(speech: np.ndarray, severity: float, random: np.random.Generator) -> np.ndarray:
    signal_to_noise = 40 * (1 - severity)  # dB
    return speech + random.normal(0, speech.std() * 10 ** (-signal_to_noise / 20), len(speech))


def _apply_low_pass(speech: np.ndarray, severity: float, random: np.random.Generator) -> np.ndarray:
    return signal.sosfilt(signal.butter(8, 7000 * 0.1**severity, fs=SAMPLE_RATE, output="sos"), speech)


def _clip_peaks(speech: np.ndarray, severity: float, random: np.random.Generator) -> np.ndarray:
    threshold = np.abs(speech).max() * 0.02**severity
    return speech.clip(-threshold, threshold)


def _add_reverb(speech: np.ndarray, severity: float, random: np.random.Generator) -> np.ndarray:
    decay = np.logspace(0, -3, int(1.2 * severity * SAMPLE_RATE))  # 60 dB, in up to 1.2 s
    impulse_response = np.append(1, 0.1 * severity * random.normal(size=len(decay)) * decay)
    return signal.fftconvolve(speech, impulse_response)[: len(speech)]


_DEGRADATIONS = {"noise": _add_noise, "muffling": _apply_low_pass, "clipping": _clip_peaks, "echo": _add_reverb}


def write_corpus(directory: Path) -> Path:
    """Write the audio and return the path of its label table. The score is 5 - 4 * severity."""
    random, rows = np.random.default_rng(0), []
    sentences = sorted(_SPEECH_DIRECTORY.glob("*.flac"))
    splits = ["train"] * (len(sentences) - len(_HELD_OUT_SPLITS)) + _HELD_OUT_SPLITS
    for sentence, split in zip(sentences, splits, strict=True):
        speech = soundfile.read(sentence)[0]
        variants = {"clean": (speech, 0.0)}
        for kind, degrade in _DEGRADATIONS.items():
            for grade, severity_range in _SEVERITY_RANGES.items():
                severity = random.uniform(*severity_range)
                variants[f"{kind}-{grade}"] = degrade(speech, severity, random), severity
        for system, (samples, severity) in variants.items():
            path = f"{system}/{sentence.stem}.wav"
            (directory / system).mkdir(parents=True, exist_ok=True)
            soundfile.write(directory / path, 0.7 * samples / np.abs(samples).max(), SAMPLE_RATE)
            rows.append({"path": path, "mos": round(5 - 4 * severity, 2), "system": system, "split": split})
    table_path = directory / "synthetic-scores.csv"
    pl.DataFrame(rows).write_csv(table_path)
    return table_path
