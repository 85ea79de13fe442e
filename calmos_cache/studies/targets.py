"""Which targets a study fits, and which scores each of its corpora contributes to one."""

from collections.abc import Sequence
from enum import Enum, auto

from calmos_cache.common.errors import CalmosError
from calmos_cache.common.progress import log
from calmos_cache.corpora.targets import find_target
from calmos_cache.store.revisions import Revision


class DefaultTargets(Enum):
    """What is fitted without --target."""

    ALL = auto()
    PRIMARY = auto()
    UNNAMED_PRIMARY = auto()  # as if each corpus had no other target, so that tables can average over corpora


def select_labels(revision: Revision, target: str | None) -> Revision:
    """Return the view of `target` or, if the corpus lacks it, that of its primary or only score."""
    name = find_target(target or "", revision.targets) or revision.primary_target
    return revision.select_target(name) if name else revision


def list_shared_targets(members: Sequence[Revision]) -> list[str]:
    """Return the targets that every multi-target corpus has, in the order and spelling of the first."""
    first, *others = [revision.targets for revision in members if revision.targets] or [()]
    return [name for name in first if all(find_target(name, targets) for targets in others)]


def get_primary_target(members: Sequence[Revision]) -> str | None:
    """Return that of the first multi-target corpus."""
    return next((revision.primary_target for revision in members if revision.targets), None)


def select_targets(members: Sequence[Revision], requested: Sequence[str], default: DefaultTargets) -> list[str | None]:
    """Return the targets of one pool. None is each corpus's primary or only score."""
    shared = list_shared_targets(members)
    if requested and (corpora := [revision for revision in members if revision.targets]):
        if not any(find_target(name, requested) for name in shared):
            raise _create_choice_error(",".join(requested), corpora)
        return [name for name in shared if find_target(name, requested)]
    if default == DefaultTargets.UNNAMED_PRIMARY or not all(revision.targets for revision in members):
        return [None]
    if default == DefaultTargets.PRIMARY:
        primaries = {find_target(revision.primary_target or "", shared) for revision in members}
        return list(primaries) if len(primaries) == 1 else [None]
    return [*shared] or [None]


def validate_requested_targets(groups: Sequence[Sequence[Revision]], requested: Sequence[str]) -> None:
    """Each of `requested` must be shared by the members of some pool, unless no corpus has several targets."""
    corpora = [revision for members in groups for revision in members if revision.targets]
    available = [name for members in groups for name in list_shared_targets(members)]
    if corpora and (unknown := [name for name in requested if not find_target(name, available)]):
        raise _create_choice_error(unknown[0], corpora)
    if corpora and requested and (names := [group[0].name for group in groups if not get_primary_target(group)]):
        log.warning("--target does not apply to corpora with a single score: %s.", ", ".join(names))


def _create_choice_error(value: str, corpora: Sequence[Revision]) -> CalmosError:
    choices = "; ".join(f"{revision.name} has {', '.join(revision.targets)}" for revision in corpora)
    rule = " Each corpus needs one of the names, and pooled corpora need all." * (len(corpora) > 1)
    return CalmosError(f"--target cannot be {value!r}: {choices}.{rule}")


def list_unscored_corpora(members: Sequence[Revision], unseen: Sequence[Revision], target: str | None) -> list[str]:
    """Return the test-only corpora that lack `target`. For the primary target, their primary score is used instead."""
    if target is None or target == get_primary_target(members):
        return []
    return [revision.name for revision in unseen if not find_target(target, revision.targets)]


def describe_targets(members: Sequence[Revision], unseen: Sequence[Revision], target: str | None) -> list[str]:
    """Return notes on the corpora that contribute another score than `target`, and on targets that are not shared."""
    unscored = list_unscored_corpora(members, unseen, target)
    scored = [revision for revision in [*members, *unseen] if revision.name not in unscored]
    if target is None:
        primaries = [f"{revision.primary_target} of {revision.name}" for revision in scored if revision.targets]
        return [f"Only the primary target is used: {', '.join(primaries)}."] if primaries else []
    notes = [
        f"{revision.name} has no target {target}, so its {revision.primary_target or 'only'} score is used instead."
        for revision in scored
        if not find_target(target, revision.targets)
    ]
    if unscored:
        notes.append(f"Not tested on {target}, for lack of that target: {', '.join(unscored)}.")
    shared = list_shared_targets(members)
    unshared = [f"{name} of {r.name}" for r in members for name in r.targets if not find_target(name, shared)]
    return notes + [f"Not fitted, since another pooled corpus lacks them: {', '.join(unshared)}."] * bool(unshared)
