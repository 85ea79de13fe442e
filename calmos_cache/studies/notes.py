"""Which notes the terminal omits, since they describe a study without qualifying its results."""

import re

# Records keep their notes, so the wording of earlier versions is listed too. A note that matches nothing is shown.
_DESCRIPTIVE_PATTERNS = (
    r"(Trained on .+, with )?[\d,]+ training, [\d,]+ validation and [\d,]+ test clips",
    r"The split is (its own|as given with the labels|70/15/15 by [^.]+)",
    r"Splits: (as given with the labels|70/15/15 by [^.]+) for .+",
    r"A split by system estimates performance on new systems",
    r"No test system occurs in training",
    r"(?P<count>\d+) of the (?P=count) test systems? did not occur in training",
    r"(Used only for testing, with all clips|Tested whole, with no part in training, choice or calibration): .+",
    r"\d+-fold cross-validation by .+ over all [\d,]+ clips",
    r"Each fold (selects|chooses) its own layer and epoch; the layer shown is that of the saved model, [\w ]+",
    r"\S+ is rated from \S+ to \S+",
    r"The methods marked adapted use \S+ as their prior",
    r"An epoch has few steps, so the peak learning rate was .+, not \S+",
    r"With epochs so short, the probes trained at a peak rate of .+, not \S+",
    r"\S+ started from \S+",
    r"The utterance-level intervals apply to new clips of the same systems",
    r"With one seed, intervals and verdicts apply to these trained networks only; --seeds 3 compares the methods",
)
_DESCRIPTIVE_NOTE = re.compile(rf"(?:{'|'.join(_DESCRIPTIVE_PATTERNS)})\.")


def is_caveat(note: str) -> bool:
    """Whether `note` may change the reader's conclusion."""
    return not _DESCRIPTIVE_NOTE.fullmatch(note)
