"""Write degraded copies of well-rated clips, with synthetic scores."""

from pathlib import Path

import numpy as np
import polars as pl
import soundfile

from calmos_cache.audio.arrays import convert_array
from calmos_cache.common.constants import SAMPLE_RATE
from calmos_cache.corpora.reader import Corpus
from pretraining.degradations import DEGRADATIONS, NON_SPEECH_GENERATORS, Context

NON_SPEECH_COUNT = 8  # additional copies of each corpus, in which silence or noise replaces the speech
_MIN_SOURCE_SCORE = 0.65  # as a fraction of the scale; a poor clip has little left to lose
_MAX_SOURCE_SECONDS = 5
_COMBINATION_RATE = 0.3  # of copies that get a second, milder degradation


def write_degraded_copies(corpus: Corpus, copy_count: int, directory: Path) -> pl.DataFrame:
    """Return each copy's `id`, its `source` clip's id, and the assumed fraction of quality `retained`."""
    lowest, highest = corpus.scale
    clips = corpus.clips.drop_nulls("file").filter(pl.col("mos") >= lowest + _MIN_SOURCE_SCORE * (highest - lowest))
    waveforms = {
        clip_id: convert_array(*soundfile.read(path, dtype="float32"))
        for clip_id, path in clips.sort("id")["id", "file"].iter_rows()
        if soundfile.info(path).duration <= _MAX_SOURCE_SECONDS
    }
    source_ids = np.resize(np.random.default_rng(0).permutation(list(waveforms)), copy_count + NON_SPEECH_COUNT)
    directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for index, source_id in enumerate(source_ids.tolist()):
        context = Context(np.random.default_rng([copy_count, index]), list(waveforms.values()))
        source = waveforms[source_id]
        if index < copy_count:
            samples, retained = _degrade_randomly(source.astype(float), context)
        else:
            samples, retained = NON_SPEECH_GENERATORS[index % len(NON_SPEECH_GENERATORS)](len(source), context), 0.0
        samples *= abs(source).max() / (abs(samples).max() or 1)  # so that 16-bit rounding adds no more noise
        soundfile.write(directory / f"{index}.wav", samples, SAMPLE_RATE)
        rows.append((f"{index}.wav", source_id, retained))
    return pl.DataFrame(rows, ["id", "source", "retained"], orient="row")


def _degrade_randomly(samples: np.ndarray, context: Context) -> tuple[np.ndarray, float]:
    """Return the degraded samples, and the assumed fraction of quality that they retain."""
    random, retained = context.random, 1.0
    frequencies = np.array([degradation.frequency for degradation in DEGRADATIONS.values()])
    kind_count = 1 + (random.uniform() < _COMBINATION_RATE)
    kinds = random.choice(list(DEGRADATIONS), kind_count, replace=False, p=frequencies / frequencies.sum())
    for kind, max_severity in zip(kinds, (1, 0.6), strict=False):
        severity = random.uniform(0.1, max_severity)
        samples = DEGRADATIONS[kind].apply(samples, severity, context)
        retained *= 1 - severity * DEGRADATIONS[kind].max_loss
    return samples, retained
