"""The methods' full names, for help texts, tables and figures. This module imports nothing."""

METHOD_TITLES = {
    "ridge": "Best-layer ridge",
    "linear": "All-layer linear",
    "kernel": "Kernel ridge",
    "ll": "Last layer (LL)",
    "ws": "Weighted sum (WS)",
    "bl": "Best layer (BL)",
    "am": "Adapters and mean (A+M)",
    "transformer": "Transformer head",
    "vivit": "Video vision transformer (ViViT)",
    "ft": "Fine-tuning (FT)",
    "ft-transformer": "Fine-tuning with a Transformer head",
    "ensemble": "Ensemble",
}


def get_method_title(method: str) -> str:
    """A custom head or a baseline keeps the name that the user gave it."""
    return METHOD_TITLES.get(method, method)
