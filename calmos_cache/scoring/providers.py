"""Select each backbone's precision, and give the members that read the same backbone one provider."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from calmos_cache.backbones.checkpoints import Checkpoint
from calmos_cache.common.constants import MFCC
from calmos_cache.common.precision import Precision, PrecisionPolicy
from calmos_cache.common.progress import log
from calmos_cache.runtime.capabilities import has_bfloat16, has_onednn_int8, has_vnni
from calmos_cache.scoring.checkpoints import find_backbone_checkpoint
from calmos_cache.scoring.features import FeatureProvider, FeatureRequest
from calmos_cache.scoring.members import Member
from calmos_cache.store.cache import Cache
from calmos_cache.store.layout import Dtype, FeatureSpec, Tier

_INT8_FORM_WARNING = (
    "The model was trained in int8, which rounds differently on a CPU without VNNI, such as this one. "
    "If its training features came from another kind of device, that can move a score by 0.1 or more."
)


def connect_providers(
    members: Sequence[Member], checkpoints: list[Checkpoint], cache: Cache | None, device: str, policy: PrecisionPolicy
) -> None:
    """Set each member's `inputs`. Raises CalmosError if the weights are missing and the cache has no features."""
    requests = {member: list(_create_requests(member, device, policy)) for member in members}
    for message in dict.fromkeys(
        message for member in members for message in _find_warnings(member, requests[member], device, policy)
    ):
        log.warning(message)
    groups = defaultdict(list)
    for member in members:
        for request in requests[member]:
            groups[request.sharing_key].append((member, request))
    providers = {}
    for key, group in groups.items():
        directory, backbone = group[0][0].directory.absolute(), group[0][1].backbone
        providers[key] = provider = FeatureProvider(
            partial(find_backbone_checkpoint, directory, backbone, checkpoints),
            cache.root if cache and not backbone.tuned_from else None,
            [request for _, request in group],
            device,
        )
        _ = provider.feature_set or provider.encoder  # without cached features, a missing checkpoint fails now
    for member in members:
        member.inputs = [(providers[request.sharing_key], request) for request in requests[member]]


def _create_requests(member: Member, device: str, policy: PrecisionPolicy) -> Iterator[FeatureRequest]:
    config = member.config
    for backbone, trained in zip(config.backbones, config.get_training_precisions(), strict=True):
        requested = None if backbone.hub_id == MFCC else policy.requested
        backbone_policy = PrecisionPolicy(requested, config.default_precision or trained, bool(config.prefers_int8))
        minimum = backbone_policy.minimum_cached
        precision = backbone_policy.select_compute_precision(has_bfloat16(device), has_onednn_int8(device))
        frame_spec = None
        if member.frame_layers:
            dtype = Dtype(str(config.frame_dtype))
            frame_spec = FeatureSpec(Tier.FRAMES, minimum, dtype, member.frame_layers, config.sampled_frame_count)
        yield FeatureRequest(backbone, config.get_layer_count(backbone), frame_spec, minimum, precision)


def _find_warnings(
    member: Member, requests: Sequence[FeatureRequest], device: str, policy: PrecisionPolicy
) -> Iterator[str]:
    for request, trained in zip(requests, member.config.get_training_precisions(), strict=True):
        requested = None if request.backbone.hub_id == MFCC else policy.requested
        is_int8 = trained == Precision.INT8
        if requested and not member.config.prefers_int8 and (requested == Precision.INT8) != is_int8:
            yield f"The model was trained in {trained}, so {requested} can move a score by 0.1 or more."
        if is_int8 and request.precision == Precision.INT8 and has_onednn_int8(device) and not has_vnni(device):
            yield _INT8_FORM_WARNING
