"""Simulated impairments of 16 kHz speech. Each maps a severity from 0 (inaudible) to 1 onto its own parameter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import signal

from calmos_cache.common.constants import SAMPLE_RATE

_PACKET_LENGTH = SAMPLE_RATE // 50


@dataclass(frozen=True)
class Context:
    random: np.random.Generator
    other_speech: Sequence[np.ndarray]  # for babble


@dataclass(frozen=True)
class Degradation:
    apply: Callable[[np.ndarray, float, Context], np.ndarray]  # (samples, severity, context) -> samples
    max_loss: float  # the assumed fraction of a score's distance from the bottom of the scale that severity 1 removes
    frequency: float = 1  # relative


def _interpolate(severity: float, mildest: float, worst: float) -> float:
    return mildest + severity * (worst - mildest)


def _interpolate_log(severity: float, mildest: float, worst: float) -> float:
    return mildest * (worst / mildest) ** severity


def _mix(speech: np.ndarray, noise: np.ndarray, snr: float) -> np.ndarray:
    """`snr` is in dB."""
    return speech + noise * speech.std() / noise.std() * 10 ** (-snr / 20)


def _generate_contour(length: int, point_count: int, deviation: float, random: np.random.Generator) -> np.ndarray:
    """A piecewise linear random gain, whose points have `deviation` in dB."""
    points = random.normal(0, deviation, point_count)
    return 10 ** (np.interp(np.linspace(0, point_count - 1, length), np.arange(point_count), points) / 20)


def generate_noise_spectrum(length: int, exponent: float, random: np.random.Generator) -> np.ndarray:
    """The real FFT of `length` samples of noise, from white at `exponent` 0 to brown at 1."""
    frequencies = np.fft.rfftfreq(length, 1 / SAMPLE_RATE)
    return np.fft.rfft(random.standard_normal(length)) * np.hypot(frequencies, 150) ** -exponent


def _generate_colored_noise(length: int, context: Context) -> np.ndarray:
    random = context.random
    spectrum = generate_noise_spectrum(length, random.uniform(0, 1), random)
    spectrum *= _generate_contour(len(spectrum), 16, 4, random)
    point_count = 2 + round(random.uniform(0, 6) * length / SAMPLE_RATE)
    deviation = float(random.choice([0, 3, 8]))
    return np.fft.irfft(spectrum, length) * _generate_contour(length, point_count, deviation, random)


def _generate_babble(length: int, context: Context) -> np.ndarray:
    random, babble = context.random, np.zeros(length)
    for index in random.integers(len(context.other_speech), size=random.choice([1, 2, 4, 8, 16])):
        speech = context.other_speech[index]
        babble += np.resize(np.roll(speech, random.integers(len(speech))), length) / speech.std()
    return babble


def _generate_transients(length: int, context: Context) -> np.ndarray:
    """Clicks, knocks and ringing objects."""
    random, noise = context.random, np.zeros(length)
    for start in random.integers(length, size=2 + random.poisson(2 * length / SAMPLE_RATE)):
        times = np.arange(length - start) / SAMPLE_RATE
        ringing = np.sin(2 * np.pi * random.uniform(100, 5000) * times)
        burst = random.uniform() * ringing + random.uniform() * _generate_colored_noise(length, context)[start:]
        noise[start:] += burst / burst.std() * np.exp(-times / _interpolate_log(random.uniform(), 0.002, 0.15))
    return noise


def _generate_hum(length: int, context: Context) -> np.ndarray:
    random, times = context.random, np.arange(length) / SAMPLE_RATE
    harmonics = np.arange(1, 13)[:, None]
    phases = 2 * np.pi * (_interpolate_log(random.uniform(), 50, 600) * harmonics * times + random.random((12, 1)))
    return (random.random((12, 1)) / harmonics * np.sin(phases)).sum(0)


def _create_noise_adder(
    generate: Callable[[int, Context], np.ndarray],
) -> Callable[[np.ndarray, float, Context], np.ndarray]:
    return lambda x, severity, context: _mix(x, generate(len(x), context), _interpolate(severity, 42, -3))


def add_modulated_noise(x: np.ndarray, severity: float, context: Context) -> np.ndarray:
    """Noise in proportion to the signal, as in ITU-T P.810."""
    return _mix(x, x * context.random.standard_normal(len(x)), _interpolate(severity, 40, 3))


def add_reverberation(x: np.ndarray, severity: float, context: Context) -> np.ndarray:
    decay_seconds = _interpolate_log(severity, 0.15, 1.5) * context.random.uniform(0.8, 1.25)  # to -60 dB
    times = np.arange(round(decay_seconds * SAMPLE_RATE)) / SAMPLE_RATE
    tail = context.random.standard_normal(len(times)) * 10 ** (-3 * times / decay_seconds) * (times > 0.004)
    tail = signal.lfilter([1], [1, -context.random.uniform(0, 0.7)], tail)  # walls absorb high frequencies
    response = _mix(signal.unit_impulse(len(tail)), tail, _interpolate(severity, 14, -8))
    return signal.fftconvolve(x, response)[: len(x)]


def add_echo(x: np.ndarray, severity: float, context: Context) -> np.ndarray:
    delay = round(context.random.uniform(0.05, 0.3) * SAMPLE_RATE)
    return _mix(x, np.pad(x, (delay, 0))[: len(x)], _interpolate(severity, 36, 4))


def clip_peaks(x: np.ndarray, severity: float, context: Context) -> np.ndarray:
    limit = abs(x).max() * _interpolate_log(severity, 0.6, 0.015)
    return x.clip(-limit, limit)


def drop_packets(x: np.ndarray, severity: float, context: Context) -> np.ndarray:
    """Lost packets are muted, or concealed by repeating the previous one."""
    random, x = context.random, x.copy()
    burst_length, gain = _PACKET_LENGTH * random.integers(1, 5), random.choice([0, 0, 1])
    starts = np.arange(_PACKET_LENGTH, len(x) - burst_length, burst_length)
    # Weighted by level, since a loss in a pause is inaudible.
    energies = np.array([x[start : start + burst_length].std() for start in starts]) + 1e-9
    count = max(1, round(len(starts) * _interpolate(severity**1.5, 0, 0.25)))
    for start in np.sort(random.choice(starts, count, replace=False, p=energies / energies.sum())):
        x[start : start + burst_length] = gain * np.resize(x[start - _PACKET_LENGTH : start], burst_length)
    return x


def limit_bandwidth(x: np.ndarray, severity: float, context: Context) -> np.ndarray:
    low = _interpolate_log(severity * context.random.uniform(), 50, 700)
    band = low, _interpolate_log(severity, 7000, 1500)
    return signal.sosfilt(
        signal.butter(context.random.integers(4, 10), band, "bandpass", fs=SAMPLE_RATE, output="sos"), x
    )


def suppress_noise(x: np.ndarray, severity: float, context: Context) -> np.ndarray:
    """Add noise and remove it with an imperfect mask, which leaves a speech enhancer's holes and musical noise."""
    random, transform = context.random, signal.ShortTimeFFT.from_window("hann", SAMPLE_RATE, 512, 384)
    generate = _generate_babble if random.uniform() < 0.3 else _generate_colored_noise
    noisy = _mix(x, generate(len(x), context), _interpolate(severity, 30, -8))
    mixture, noise = transform.stft(noisy), transform.stft(noisy - x)
    noise_power = abs(noise) ** 2
    if random.uniform() < 0.5:  # spectral subtraction knows only the noise's mean spectrum
        mask = (1 - random.uniform(1.5, 4) * noise_power.mean(1, keepdims=True) / abs(mixture) ** 2).clip(0) ** 0.5
    else:
        speech_power = abs(mixture - noise) ** 2 * random.lognormal(0, 1, noise.shape)
        mask = speech_power / (speech_power + random.uniform(1, 6) * noise_power)
    return transform.istft(mixture * mask.clip(random.choice([0, 0.02, 0.1])), k1=len(x))


def quantize_spectrum(x: np.ndarray, severity: float, context: Context) -> np.ndarray:
    """A transform codec at a low bit rate, whose steps follow each frame's level."""
    transform = signal.ShortTimeFFT.from_window("hann", SAMPLE_RATE, 512, 256)
    spectrum = transform.stft(x)
    steps = abs(spectrum).mean(0).clip(1e-12) * _interpolate_log(severity, 0.3, 12)
    return transform.istft((spectrum / steps).round() * steps, k1=len(x))


def extend_pauses(x: np.ndarray, severity: float, context: Context) -> np.ndarray:
    """Add up to 3 s of silence, digital or at the clip's own noise floor, which should not change a score."""
    random = context.random
    lengths = (severity * 3 * SAMPLE_RATE * random.dirichlet([1, 1])).astype(int)
    frames = x[: len(x) - len(x) % 1024].reshape(-1, 1024)
    floor_spectrum = abs(np.fft.rfft(frames[frames.std(1).argmin()] * np.hanning(1024))) / 20  # the window's gain
    floor = signal.fftconvolve(
        random.standard_normal(lengths.sum() + 1023), np.fft.fftshift(np.fft.irfft(floor_spectrum)), "valid"
    )
    floor *= min(random.choice([0, 1, 1]), 0.003 * x.std() / max(floor.std(), 1e-12))  # it may have had no pause
    return np.concatenate([floor[: lengths[0]], x, floor[lengths[0] :]])


NON_SPEECH_GENERATORS: list[Callable[[int, Context], np.ndarray]] = [
    lambda length, context: np.zeros(length),
    _generate_colored_noise,
    _generate_transients,
    _generate_hum,
]
DEGRADATIONS = {
    "noise": Degradation(_create_noise_adder(_generate_colored_noise), 0.9, 3),
    "babble": Degradation(_create_noise_adder(_generate_babble), 0.9, 2),
    "transients": Degradation(_create_noise_adder(_generate_transients), 0.65),
    "hum": Degradation(_create_noise_adder(_generate_hum), 0.7, 0.5),
    "modulated-noise": Degradation(add_modulated_noise, 0.9, 0.5),
    "reverberation": Degradation(add_reverberation, 0.75, 1.5),
    "echo": Degradation(add_echo, 0.8),
    "clipping": Degradation(clip_peaks, 0.85),
    "dropouts": Degradation(drop_packets, 0.9, 1.5),
    "bandwidth": Degradation(limit_bandwidth, 0.65),
    "suppression": Degradation(suppress_noise, 0.9, 2),
    "codec": Degradation(quantize_spectrum, 0.8),
    "pauses": Degradation(extend_pauses, 0, 1.5),
}
