"""Decoding with FFmpeg, through PyAV, for the formats that libsndfile rejects."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from calmos_cache.audio import streams
from calmos_cache.audio.streams import Decoder, StreamReader, UnusableAudioError

if TYPE_CHECKING:
    from av.container import InputContainer

_FFMPEG_FORMATS = "mov,matroska,aac,amr,asf,wv"  # no playlists, which would open other files and URLs
_FORMATS_WITH_DURATION = ("mov,mp4,m4a,3gp,3g2,mj2", "matroska,webm", "asf", "wv")  # FFmpeg estimates the others'
_MAX_PACKET_BYTES = 1 << 18
_MAX_CODEC_PADDING_SECONDS = 0.2


class UnsupportedFormatError(Exception):
    """FFmpeg cannot open the stream either. The message is a suffix for libsndfile's reason."""


def open_with_ffmpeg(reader: StreamReader) -> Iterator[Decoder]:
    try:
        import av
    except ImportError as error:
        raise UnsupportedFormatError(", and PyAV is not installed; install the package av") from error
    # Matroska's demuxer silently drops an incomplete last packet. Padding completes it, so that it can be detected.
    if reader.read(4) == b"\x1a\x45\xdf\xa3":
        reader.padding = range(reader.size, reader.size + _MAX_PACKET_BYTES)
    reader.seek(0)
    try:
        container = av.open(reader, "r", options={"format_whitelist": _FFMPEG_FORMATS})
    except av.FFmpegError as error:
        raise UnsupportedFormatError from error
    with container:
        if not container.streams.audio:
            raise UnusableAudioError("it has no audio track")
        stream = container.streams.audio[0]
        if not (stream.codec_context and stream.codec_context.sample_rate):
            raise UnusableAudioError("it cannot be decoded (its audio track has an unknown codec or sample rate)")
        declared = 0.0
        if container.format.name in _FORMATS_WITH_DURATION:
            if stream.duration and stream.time_base:
                declared = float(stream.duration * stream.time_base)
            elif len(container.streams) == 1:
                # Matroska stores the end time, and an excerpt may keep its source's timestamps.
                declared = ((container.duration or 0) - max(container.start_time or 0, 0)) / av.time_base
        blocks = _read_ffmpeg_blocks(container, reader, declared)
        yield Decoder(stream.codec_context.sample_rate, stream.codec_context.layout.nb_channels, declared, blocks)


def _read_ffmpeg_blocks(container: "InputContainer", reader: StreamReader, declared: float) -> Iterator[np.ndarray]:
    """`container` reads from `reader`, and its header declares `declared` seconds."""
    import av

    stream = container.streams.audio[0]
    rate = stream.codec_context.sample_rate
    resampler, frame_count, data_end = av.AudioResampler("fltp", rate=rate), 0, 0
    has_packet_offsets = container.format.name != "asf"
    try:
        for packet in container.demux():
            data_end = max(data_end, (packet.pos or 0) + packet.size)
            if packet.is_corrupt or (has_packet_offsets and data_end > reader.size):
                raise UnusableAudioError(streams.INCOMPLETE_PACKET)
            for frame in stream.decode(packet) if packet.stream is stream else []:
                for converted in resampler.resample(frame):
                    frame_count += converted.samples
                    if (converted.sample_rate, converted.format.name) != (rate, "fltp"):
                        raise ValueError  # the resampler passes frames through if the first needed no conversion
                    yield converted.to_ndarray().T
    except av.FFmpegError as error:
        raise UnusableAudioError(f"it cannot be decoded ({error.strerror})") from error
    except ValueError as error:
        raise UnusableAudioError(
            "its sample rate or channel count changes within the stream (convert it to WAV or FLAC)"
        ) from error
    if frame_count / rate < declared - _MAX_CODEC_PADDING_SECONDS:
        raise UnusableAudioError(streams.TRUNCATED)
    # An MP3 track's frames may follow `data_end`, because of an edit list or lacing.
    has_mp3_track = any(track.codec_context and "mp3" in track.codec_context.name for track in container.streams.audio)
    if streams.has_appended_frames(reader, data_end, reader.size, adts_only=has_mp3_track):
        raise UnusableAudioError(streams.APPENDED_FRAMES)
