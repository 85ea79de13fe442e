"""The `relabel` command: new labels for cached clips. No audio is needed."""

from collections.abc import Iterable, Mapping

from calmos_cache.common.arguments import StrPath, expand_user
from calmos_cache.corpora.ratings import Scale
from calmos_cache.corpora.reader import TableOptions
from calmos_cache.store import labels
from calmos_cache.store.cache import open_cache


def relabel(
    table: StrPath,
    *,
    cache: StrPath | None = None,
    name: str | None = None,
    scale: Scale | None = None,
    column: Mapping[str, str] | None = None,
    target: str | Iterable[str] | None = None,
    others: str | None = None,
    split_by: str | None = None,
) -> str:
    """Commit `table` as the new revision of its corpus, and return a summary of the changes to the current labels.

    `others` is whether to `keep` or `drop` the cached clips that `table` omits. It is required if there are any.
    `name` is the corpus in the directory `cache`, by default that of `table`'s directory. `scale`, `column`, `target`
    and `split_by` are as for `extract`. Raises CalmosError if `table` is invalid, or lists a clip that is not cached.
    """
    policy = labels.UpdatePolicy(relabel=True, others=others)
    table_options = TableOptions(scale, column, split_by, name, target)
    history, corpus = labels.join_cached_audio(expand_user(table), open_cache(cache), table_options)
    labels.validate_cached_audio(corpus, history.name)
    plan = labels.plan_revision(history, corpus, table_options, policy)
    labels.commit_revision(plan)
    return plan.format_summary()
