"""The label tables of published corpora, as data: how each is recognized, and what its columns mean."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from calmos_cache.corpora.ratings import parse_count, parse_variance

SOURCE_COLUMN = "#source"  # the table's path, which the expressions below may use
AUDIO_PATH, STIMULUS_NAME = "#audio_path", "#stimulus_name"  # added to webMUSHRA's results
FROM_FILE_NAME = "#file_name"

Column = str | pl.Expr  # a plain string names a column of the table


def list_source_columns(columns: Iterable[Column]) -> set[str]:
    """Return the names of the table's columns that `columns` read."""
    expressions = (pl.col(column) if isinstance(column, str) else column for column in columns)
    return {name for expression in expressions for name in expression.meta.root_names()}


@dataclass(frozen=True)
class TableSchema:
    title: str
    fields: str  # the required header names, or the column names if it has no header
    columns: Mapping[str, Column]
    is_headerless: bool = False
    clip_path_pattern: str = ""  # a pattern that its first path matches
    table_path_pattern: str = ""  # a pattern that the table's path matches
    row_filter: pl.Expr | None = None  # selects the rows that are scored
    language: str | pl.Expr | None = None
    kind: str | None = "speech"
    split: str | None = None  # for every row; or FROM_FILE_NAME
    scale: tuple[float, float] | None = None
    split_by_directory: bool = False  # train/ or test/, with validation taken from the first
    has_unique_clips: bool = False
    targets: tuple[str, ...] = ()  # its score columns, if it may have several
    has_dimension_rows: bool = False  # whether it may have a row for each target
    stimulus_column: str = ""  # of webMUSHRA's results, whose audio paths are in the test's configuration

    @property
    def text_fields(self) -> set[str]:
        """The columns that are read, except scores, which may be lists."""
        columns = [column for name, column in self.columns.items() if name != "mos"]
        return list_source_columns(columns) | ({"trial_id", self.stimulus_column} if self.stimulus_column else set())

    def matches_header(self, header: list[str]) -> bool:
        return not self.is_headerless and set(self.fields.split()) <= set(header)


def _extract_text(column: str, pattern: str) -> pl.Expr:
    return pl.col(column).str.extract(pattern)


def _join_columns(*columns: Column) -> pl.Expr:
    return pl.concat_str(*columns, separator="/")


def _parse_variance(count_name: str, std_name: str) -> dict[str, Column]:
    return {"ratings": parse_count(count_name), "variance": parse_variance(std_name, exponent=2)}


def _create_means_schema(
    title: str, pattern: str, system: str | pl.Expr, path: Column = "name", **metadata: Any
) -> TableSchema:
    """Lines of a name and a mean, with no header. A string `system` is a pattern that extracts it from the name."""
    system = _extract_text("name", system) if isinstance(system, str) else system
    columns = {"path": path, "mos": "mos", "system": system, **metadata.pop("columns", {})}
    return TableSchema(title, "name mos", columns, is_headerless=True, clip_path_pattern=pattern, **metadata)


_WAV_PATH = "wav/" + pl.col("name")
_BVCC_LANGUAGE = pl.when(pl.col(SOURCE_COLUMN).str.contains("/ood/DATA/")).then(pl.lit("zh")).otherwise(pl.lit("en"))
_NISQA_SET = _extract_text("filepath_deg", r"(NISQA_[A-Z]+_[A-Z0-9]+)/")
_NISQA_COLUMNS: dict[str, Column] = {
    "path": "filepath_deg",
    "mos": "mos",
    "corpus": _NISQA_SET,
    "split": _NISQA_SET.str.extract("_([A-Z]+)_"),
    **_parse_variance("votes", "mos_std"),
}
_NISQA_TARGETS = ("mos", "noi", "dis", "col", "loud")
_NISQA_LANGUAGE = pl.when(_NISQA_SET != "NISQA_TEST_LIVETALK").then(pl.lit("en"))  # sources disagree on that one
_TCD_SYSTEM = _join_columns(_extract_text("filename", r"^C_\d+_([A-Z]+)_"), "conditionid")
_BLIZZARD_PATTERN = r"blizzard(\d{4})_mos(_\w+)?\.csv$"
_BLIZZARD_SET = pl.col(SOURCE_COLUMN).str.replace(f".*{_BLIZZARD_PATTERN}", "${1}${2}")
_URGENT_SUBMISSION = _extract_text("sample_id", "([^_]+)_[^_]+_[^_]+$")
# URGENT 2024 has 23 submissions, so ids that yield more systems have an unknown format.
_URGENT_SYSTEM = pl.when(_URGENT_SUBMISSION.n_unique() <= 23).then(_URGENT_SUBMISSION)

PUBLISHED_SCHEMAS = (
    TableSchema(
        "BVCC's ratings", "system name mos unused listener",
        {"path": _WAV_PATH, "mos": "mos", "system": "system", "listener": "listener"},
        is_headerless=True, table_path_pattern="(TRAIN|DEV|TEST)SET$", language=_BVCC_LANGUAGE, split=FROM_FILE_NAME,
    ),
    _create_means_schema(
        "BVCC's means", "^wav/sys[^-]+-utt", "^([^-]+)-", _WAV_PATH, language=_BVCC_LANGUAGE, split=FROM_FILE_NAME
    ),
    _create_means_schema(
        "SingMOS", "^wav/voicemos2024-track2-", "track2-([^-]+)-", _WAV_PATH, kind="singing", split=FROM_FILE_NAME
    ),
    _create_means_schema(
        "VoiceMOS 2023 track 1", "^VoiceMOS2023Track1-", "^[^-]+-([^_]+)_", language="fr", split="test",
        columns={"corpus": _extract_text("name", "-(NEB|AD)_").replace({"NEB": "track1a", "AD": "track1b"})},
    ),
    _create_means_schema(
        "VoiceMOS 2023 track 2", "^VoiceMOS2023Track2-", "^[^-]+-([^-]+)-", language="en", split="test",
        kind="singing", columns={"corpus": pl.lit("track2")},
    ),
    _create_means_schema(
        "VoiceMOS 2023 track 3", "^VoiceMOS2023Track3-", "^[^-]+-(.+)_TMHINT_", language="zh",
        split="test", row_filter=~pl.col("name").str.contains("Track3-TMHINT_"), columns={"corpus": pl.lit("track3")},
    ),
    _create_means_schema(
        "Blizzard, as UTMOSv2 keeps it", "", _join_columns(_BLIZZARD_SET, _extract_text("name", "^([^_]+)_")),
        _join_columns(pl.col(SOURCE_COLUMN).str.replace(f".*{_BLIZZARD_PATTERN}", "blizzard${1}_wavs${2}"), "name"),
        table_path_pattern=_BLIZZARD_PATTERN,
        language=pl.when(_BLIZZARD_SET.str.contains("^2011|_E")).then(pl.lit("en")),
        columns={"corpus": "blizzard" + _BLIZZARD_SET},
    ),
    TableSchema(
        "SOMOS's ratings", "systemid utteranceid choice listenerid",
        {"path": "utteranceid", "mos": "choice", "system": "systemid", "listener": "listenerid"},
        language="en", split=FROM_FILE_NAME,
    ),
    TableSchema(
        "SOMOS's means", "utteranceid mean",
        {"path": "utteranceid", "mos": "mean", "system": _extract_text("utteranceid", r"_(\d{3})\.wav$")},
        clip_path_pattern=r"_\d{3}\.wav$", language="en", split=FROM_FILE_NAME,
    ),
    TableSchema(
        "TMHINT-QI", "method snr noise quality_score file_name",
        {
            "path": "file_name", "mos": "quality_score", "listener": pl.lit("unknown"),
            "system": pl.concat_str("method", "snr", "noise", separator="/", ignore_nulls=True),
        },
        row_filter=pl.col("quality_score").is_not_null(), language="zh", split_by_directory=True,
    ),
    TableSchema(
        "NISQA", "filepath_deg mos votes mos_std con", {**_NISQA_COLUMNS, "system": _join_columns(_NISQA_SET, "con")},
        clip_path_pattern="NISQA_", language=_NISQA_LANGUAGE, targets=_NISQA_TARGETS,
    ),
    TableSchema(
        "NISQA's means", "filepath_deg mos votes mos_std", _NISQA_COLUMNS, clip_path_pattern="NISQA_",
        language=_NISQA_LANGUAGE, targets=_NISQA_TARGETS,
    ),
    TableSchema(
        "PSTN", "filename mos std 95%ci votes",
        {"path": "filename", "mos": "mos", **_parse_variance("votes", "std")},
        table_path_pattern=r"pstn[^/]*$", language="en",
    ),
    *(
        TableSchema(
            "TCD-VoIP", f"filename conditionid {mos}", {"path": "filename", "system": _TCD_SYSTEM, "mos": mos},
            clip_path_pattern=r"^C_\d+_", language="en",
        )
        for mos in ("sample_mos", "mos")
    ),
    *(
        TableSchema(
            "BRSpeechMOS", f"filepath {mos} condition db", {"path": "filepath", "mos": mos, "system": "db"},
            language="pt",
        )
        for mos in ("mos", "score")
    ),
    *(
        TableSchema(
            "VoiceMOS 2024 track 3", f"{name} sig bak ovr {' '.join(listener)}",
            {
                "path": "voicemos2024-track3-" + pl.col(name), "mos": "ovr",
                "system": _extract_text(name, r"_(sys\d+)_"), **listener,
            },
            clip_path_pattern=r"_sys\d+_", language="en", split="test", targets=("SIG", "BAK", "OVR"),
        )
        for name, listener in {"systems": {}, "sample_id": {"listener": "listener"}}.items()
    ),
    TableSchema(
        "AudioMOS 2025 track 2", "data_path production_quality content_enjoyment",
        {
            "path": "data_path", "mos": "production_quality",
            "system": _extract_text("data_path", "track2-(sys[^-]+)-"),
            "split": _extract_text(SOURCE_COLUMN, r"(train|dev)_list[^/]*$").fill_null("test"),
        },
        kind=None, scale=(1, 10),
        targets=("Production_Quality", "Production_Complexity", "Content_Enjoyment", "Content_Usefulness"),
    ),
    TableSchema(
        "AudioMOS 2025 track 3", "uttid lisid rating",
        {
            "path": "wav/" + pl.col("uttid"), "mos": "rating", "listener": "lisid",
            "system": _extract_text("uttid", "track3-([^_]+_[^_]+)_"),
            "split": _extract_text(SOURCE_COLUMN, "(train|val|test)/[^/]+$"),
        },
        clip_path_pattern="audiomos-track3-", language="en",
    ),
    TableSchema(
        "URGENT 2024, as SHEET exports it", "wav_path sample_id sampling_rate score raw_ratings",
        {"path": "wav_path", "mos": "score", "system": _URGENT_SYSTEM}, language="en", split="test",
    ),
    TableSchema(
        "TTSDS2", "audio dataset system rating_type value annotator",
        {"path": "audio", "mos": "value", "system": _join_columns("dataset", "system"), "listener": "annotator"},
        row_filter=pl.col("rating_type") == "mos", language="en",
    ),
    TableSchema(
        "CHiME-7 UDASE", "condition sample mos",
        {"path": _join_columns(pl.lit("data"), "condition", "sample"), "mos": "mos", "system": "condition"},
        table_path_pattern=r"MOS_results[^/]*$", row_filter=pl.col("condition").str.to_lowercase() != "ref",
        language="en", split="test", has_unique_clips=True, has_dimension_rows=True,
    ),
    *(
        TableSchema(
            "webMUSHRA's results", f"trial_id {stimulus} {score}",
            {"path": AUDIO_PATH, "mos": score, "system": STIMULUS_NAME, "listener": pl.lit("unknown")},
            kind=None, scale=scale, stimulus_column=stimulus,
        )
        for stimulus, score, scale in [
            ("rating_stimulus", "rating_score", (0, 100)),  # MUSHRA pages
            ("stimuli", "stimuli_rating", None),  # Likert pages
        ]
    ),
)  # fmt: skip
