"""Times a shuffled epoch through FeatureDataset against one float32 safetensors file for each clip, on generated data.

Every contender runs in a DataLoader with the same settings and order, and yields equal batches. The authors' route
loads a clip's file, takes a layer, pads the batch and, for means, pools it. safetensors maps the file, so that route
also reads only the pages of the layer. CPU seconds include the workers', and their start-up.
"""

import os
import statistics
import tempfile
import time
from functools import partial
from io import FileIO
from pathlib import Path

import click
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.harness import describe_machine, print_row
from benchmarks.synthetic import BACKBONE, CORPUS, FeatureShape, generate_cache
from calmos_cache import FeatureDataset, collate_frames, open_cache

# Four layers instead of 25 keep the files under 3 GB. That does not affect the time to read one layer.
SHAPE, LAYER, CLIP_COUNT = FeatureShape(layer_count=4), 2, 512
BATCH_SIZE = 64  # the paper's


class FileDataset:
    def __init__(self, paths, scores, read_layer):
        self.paths, self.scores, self.read_layer = paths, scores, read_layer

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read_layer(self.paths[index]), self.scores[index]


def load_layer(path):
    return load_file(path)["states"][LAYER]


def slice_layer(path):
    with safe_open(path, "pt") as file:
        return file.get_slice("states")[LAYER]


def pad_batch(items):
    clips, scores = zip(*items, strict=True)
    return pad_sequence(clips, batch_first=True)[:, None], torch.tensor(list(map(len, clips))), torch.stack(scores)


def pool_batch(items):
    frames, lengths, scores = pad_batch(items)
    return frames.sum(2) / lengths[:, None, None], scores


def create_loader(dataset, collate, worker_count):
    generator = torch.Generator().manual_seed(0)
    options = {"num_workers": worker_count, "multiprocessing_context": "fork"} if worker_count else {}
    return DataLoader(dataset, BATCH_SIZE, shuffle=True, generator=generator, collate_fn=collate, **options)


def evict_files(directory):
    for path in filter(Path.is_file, directory.rglob("*")):
        with FileIO(path) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_clocks():
    """Elapsed seconds, and CPU seconds of this process and its finished workers."""
    times = os.times()
    return time.perf_counter(), time.process_time() + times.children_user + times.children_system


def time_epochs(loaders, repeat_count, prepare):
    """Return each loader's median elapsed and CPU seconds. Epochs are interleaved, so that noise affects all alike."""
    samples = [[] for _ in loaders]
    for _ in range(repeat_count):
        for loader, loader_samples in zip(loaders, samples, strict=True):
            prepare()
            start_times = read_clocks()
            for _ in loader:
                pass
            loader_samples.append([stop - start for start, stop in zip(start_times, read_clocks(), strict=True)])
    return [list(map(statistics.median, zip(*loader_samples, strict=True))) for loader_samples in samples]


@click.command(help=__doc__)
@click.option("--repeats", default=3, show_default=True, help="Epochs of each contender, of which the median counts.")
def main(repeats):
    print(describe_machine("cpu"), f"{CLIP_COUNT} clips of BVCC's lengths, in batches of {BATCH_SIZE}.")
    columns = "Clips/s", "The authors' route", "Ratio", "By CPU time", "Slicing the layer", "Ratio", "By CPU time"
    print_row("One layer's", "From", "Workers", *columns, header=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        generate_cache(directory, CORPUS, (CLIP_COUNT, 2, 2), SHAPE, frames="all")
        features = open_cache(directory).features(CORPUS, BACKBONE)
        datasets = {tier: FeatureDataset(features, tier=tier, layers=[LAYER]) for tier in ("frames", "means")}
        ids, scores = datasets["frames"].ids, datasets["frames"].scores
        paths = [directory / f"{clip_id}.safetensors" for clip_id in ids]
        for clip_id, path in zip(ids, paths, strict=True):
            save_file({"states": torch.from_numpy(features.frames(clip_id)).float()}, path)
        baselines = [FileDataset(paths, scores, read_layer) for read_layer in (load_layer, slice_layer)]

        for tier, collate, collate_baseline in ("frames", collate_frames, pad_batch), ("means", None, pool_batch):
            for source, worker_count in ("memory", 0), ("disk", 0), ("memory", 2):
                loaders = [create_loader(datasets[tier], collate, worker_count)]
                loaders += [create_loader(baseline, collate_baseline, worker_count) for baseline in baselines]
                if (tier, source, worker_count) == ("frames", "memory", 0):  # generated means are independent of frames
                    for batch, *baseline_batches in zip(*loaders, strict=True):
                        assert all(all(map(torch.equal, batch, other)) for other in baseline_batches)
                prepare = partial(evict_files, directory) if source == "disk" else lambda: None
                (seconds, cpu_seconds), *baseline_times = time_epochs(loaders, repeats, prepare)
                cells = [f"{CLIP_COUNT / seconds:,.0f}"]
                for elapsed, cpu in baseline_times:
                    cells += f"{CLIP_COUNT / elapsed:,.0f}", f"{elapsed / seconds:.1f}", f"{cpu / cpu_seconds:.1f}"
                print_row(tier, source, worker_count, *cells)


if __name__ == "__main__":
    main()
