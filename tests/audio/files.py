"""Encoded audio files as bytes."""

import io

import av
import numpy as np
import soundfile

from calmos_cache.audio.scanning import scan_sources
from calmos_cache.audio.streams import UnusableAudioError

SAMPLE_RATE = 16_000


def create_signal(seconds=3.0, seed=0, rate=SAMPLE_RATE):
    """Noise in its first half and near silence in its second, so that a variable bit rate varies."""
    samples = np.random.default_rng(seed).normal(0, 0.1, round(seconds * rate)).astype(np.float32)
    samples[len(samples) // 2 :] *= 0.001
    return samples


def encode_with_libsndfile(samples, audio_format, subtype=None, rate=SAMPLE_RATE):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=audio_format)
    return file.getvalue()


def encode_with_ffmpeg(samples, container, codec, rate=SAMPLE_RATE, is_vbr=False, has_video=False, **muxer_options):
    file = io.BytesIO()
    quality = {"flags": "+qscale", "global_quality": "236"} if is_vbr else {"b": "64000"}
    with av.open(file, "w", container, options=muxer_options) as output:
        stream = output.add_stream(codec, rate, quality, layout="mono")
        if has_video:
            video = output.add_stream("mpeg4", 1, width=32, height=32)
            output.mux([*video.encode(av.VideoFrame(32, 32, "yuv420p")), *video.encode(None)])
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def create_id3_tag(size):
    picture = b"\0image/png\0\3\0" + np.random.default_rng(0).bytes(size)
    frame = b"APIC" + len(picture).to_bytes(4) + b"\0\0" + picture
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame


def scan_recording(path):
    """Scan one entire file, and raise UnusableAudioError if it is unusable."""
    [result] = scan_sources([path])
    if isinstance(result, str):
        raise UnusableAudioError(result)
    return result
