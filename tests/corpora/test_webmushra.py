import pytest

from calmos_cache import CalmosError
from calmos_cache.corpora.reader import TableOptions, read_corpus
from tests.corpora.test_reading import touch_files

HEADER = "session_test_id,email,age,trial_id,rating_stimulus,rating_score,rating_time,rating_comment\n"
PAGE = """{{type: mushra, id: {0}, reference: configs/audio/{0}_ref.wav, createAnchor35: true,
      stimuli: {{007: configs/audio/{0}_a.wav, no: configs/audio/{0}_b.wav}}}}"""
CONFIG = f"""testId: codecs
pages:
  - {{type: generic, id: welcome}}
  - {PAGE.format("training")}
  - - random
    - {PAGE.format("t1")}
    - {PAGE.format("t2")}
"""
SCORES = {"reference": 90, "anchor35": 10, "007": 40, "no": 0}
RESULTS = HEADER + "".join(
    f'codecs,{listener},30,{trial},{stimulus},{score + bias},5000,"a, b"\n'
    for listener, bias in {"p": 0, "q": 10}.items()
    for trial in ("training", "t1", "t2")
    for stimulus, score in SCORES.items()
)
EXPECTED = [
    (f"{trial}_{suffix}.wav", mos, system, 2)
    for trial in ("t1", "t2")
    for suffix, mos, system in [("ref", 95, "reference"), ("a", 45, "007"), ("b", 5, "no")]
]


@pytest.fixture
def results_path(tmp_path):
    touch_files(tmp_path, "results/codecs/mushra.csv", *(f"configs/audio/{row[0]}" for row in EXPECTED))
    (tmp_path / "configs/test.yaml").write_text(CONFIG)
    (tmp_path / "configs/default.yaml").write_text(CONFIG.replace("codecs", "other").replace("_a.wav", "_c.wav"))
    (tmp_path / "results/codecs/mushra.csv").write_text(RESULTS)
    return tmp_path / "results/codecs/mushra.csv"


def test_results_are_joined_to_the_configuration(tmp_path, results_path):
    for source in (results_path, results_path.parent, tmp_path):
        corpus = read_corpus(source)
        rows = corpus.clips.select("file", "mos", "system", "ratings").rows()
        assert rows == [(str(tmp_path / "configs/audio" / name), *labels) for name, *labels in EXPECTED]
        assert corpus.scale == (0, 100)
    assert (
        read_corpus(results_path, TableOptions(split_by="trial_id")).clips["group"].to_list() == ["t1"] * 3 + ["t2"] * 3
    )


def test_audio_is_located_without_configuration(tmp_path):
    names = [f"wav/{trial}/{stimulus}.wav" for trial in ("t1", "t2") for stimulus in ("reference", "007", "no")]
    touch_files(tmp_path, *names)
    (tmp_path / "mushra.csv").write_text(RESULTS)
    assert read_corpus(tmp_path).clips.select("id", "mos").rows() == list(zip(names, [95, 45, 5] * 2, strict=True))


def test_path_column_replaces_the_configuration(tmp_path):
    (tmp_path / "mushra.csv").write_text("trial_id,rating_stimulus,rating_score,path\nt1,C1,80,x.wav\n")
    assert read_corpus(tmp_path).clips.select("id", "mos", "system").rows() == [("x.wav", 80, "C1")]


def test_likert_results(results_path):
    results_path.unlink()
    header = "session_test_id,trial_id,stimuli_rating,stimuli,rating_time\n"
    results_path.with_name("lss.csv").write_text(header + 'codecs,t1," 4 ",007,1\ncodecs,t1," 5 ",007,1\n')
    corpus = read_corpus(results_path.parent)
    assert (corpus.scale, corpus.clips.select("id", "mos").rows()) == ((1, 5), [("t1_a.wav", 4.5)])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("007:", "C1:", "line 8: trial t1, stimulus 007"),
        ("audio/t2_", "audio/t1_", "trials t1, t2 rate the same files"),
        ("id: training", "id: t1", "trial t1, stimulus reference several files"),
    ],
)
def test_mismatched_configuration_is_rejected(tmp_path, results_path, old, new, message):
    (tmp_path / "configs/test.yaml").write_text(CONFIG.replace(old, new))
    with pytest.raises(CalmosError, match=message):
        read_corpus(results_path)
