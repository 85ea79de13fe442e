"""Times reading a table of a million ratings, and checking and hashing 16 kHz WAV files, on generated data."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import soundfile

from benchmarks.extract import generate_clips
from benchmarks.harness import describe_machine, measure_seconds, print_row, run_isolated
from calmos_cache.audio.scanning import scan_files
from calmos_cache.corpora.reader import read_corpus
from calmos_cache.runtime.process import configure_process

RATING_COUNT, CLIP_COUNT = 1_000_000, 125_000


def time_table(path):
    configure_process()
    return measure_seconds(lambda: read_corpus(path))


def time_scan(directory):
    configure_process()
    return measure_seconds(lambda: scan_files("Checking", list(map(Path, read_corpus(directory).clips["file"]))))


def main():
    print(describe_machine("cpu"))
    print_row("Job", "Seconds", "Rate", "The library call alone", "Peak GB", header=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory, random = Path(temporary_directory), np.random.default_rng(0)
        (work_directory / "wav").mkdir()
        for clip_index in range(CLIP_COUNT):
            (work_directory / "wav" / f"{clip_index}.wav").touch()
        ratings = pl.DataFrame(
            {"clip": random.permutation(RATING_COUNT) % CLIP_COUNT, "mos": random.integers(1, 6, RATING_COUNT)}
        )
        ratings.select(
            path=pl.format("wav/{}.wav", "clip"),
            mos="mos",
            system=pl.col("clip") % 500,
            listener=pl.int_range(pl.len()) % 900,
        ).write_csv(work_directory / "labels.csv")
        seconds, peak_bytes = run_isolated(time_table, work_directory / "labels.csv")
        baseline_seconds = measure_seconds(lambda: pl.read_csv(work_directory / "labels.csv"))
        job = f"Read and check {RATING_COUNT:,} ratings, and find their {CLIP_COUNT:,} files"
        print_row(
            job,
            f"{seconds:.1f}",
            f"{RATING_COUNT / seconds:,.0f} rows/s",
            f"{baseline_seconds:.2f} s",
            f"{peak_bytes / 1e9:.1f}",
        )

        generate_clips(work_directory / "audio", (1, 10), 10_000, padded=False)
        paths = list((work_directory / "audio").iterdir())
        duration = sum(soundfile.info(path).duration for path in paths)
        seconds, peak_bytes = run_isolated(time_scan, work_directory / "audio")
        baseline_seconds = measure_seconds(lambda: [len(soundfile.read(path, dtype="float32")[0]) for path in paths])
        job = f"Check and hash {len(paths):,} WAV files of 1 to 10 s"
        print_row(
            job,
            f"{seconds:.1f}",
            f"{duration / seconds:,.0f} audio s/s",
            f"{baseline_seconds:.2f} s",
            f"{peak_bytes / 1e9:.1f}",
        )


if __name__ == "__main__":
    main()
