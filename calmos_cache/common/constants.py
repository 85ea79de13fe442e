"""Constants and option values that several packages share. This module imports nothing."""

SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 30 * SAMPLE_RATE  # the maximum length of one encoder input

# The feature set that needs no weights. It is computed per segment, which is the input of ViViT.
MFCC, MFCC_HOP, SEGMENT_SAMPLES = "mfcc", 256, 5 * SAMPLE_RATE
SEGMENT_FRAMES = SEGMENT_SAMPLES // MFCC_HOP + 1

FRAME_DTYPES = ("float16", "int8")

RECIPES = ("default", "paper")
METRICS = ("mse", "lcc", "srcc", "ktau")
SELECTION_METRICS = (*METRICS, *(f"system-{metric}" for metric in METRICS))
