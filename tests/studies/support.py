from dataclasses import replace

import polars as pl

from calmos_cache import open_cache

IS_TEST = pl.col("split") == "test"
ROW_INDEX = pl.int_range(pl.len())


def relabel_corpus(name="corpus", /, **columns):
    history = open_cache().load_history(name)
    current = history.get_current()
    history.save(replace(current, clips=current.clips.with_columns(**columns), replaces=history.known_ids))


def get_digests(task, rows):
    return task.features[0].clips["digest"].gather(rows).to_list()
