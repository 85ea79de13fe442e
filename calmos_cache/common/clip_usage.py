"""The clips whose labels influenced a set of weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class ClipUsage:
    """Both fields hold audio digests. A clip may be in both."""

    trained: frozenset[str] = frozenset()  # contributed gradients
    validated: frozenset[str] = frozenset()  # selected an epoch or a layer

    def __bool__(self) -> bool:
        return bool(self.trained or self.validated)

    def __or__(self, other: "ClipUsage") -> "ClipUsage":
        return ClipUsage(self.trained | other.trained, self.validated | other.validated)

    @classmethod
    def from_json(cls, content: Mapping[str, Iterable[str]] | None) -> "ClipUsage":
        """None means no clips. Raises KeyError or TypeError if `content` is malformed."""
        if content is None:
            return cls()
        return cls(frozenset(map(str, content["trained"])), frozenset(map(str, content["validated"])))

    def to_json(self) -> dict[str, list[str]]:
        return {"trained": sorted(self.trained), "validated": sorted(self.validated - self.trained)}
