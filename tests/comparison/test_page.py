import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from calmos_cache import compare, extract, load_model
from calmos_cache.comparison import listening
from tests.scoring.support import invoke_cli
from tests.support import make_waveform, write_audio

NAME = '"><img src=x onerror=alert(1)>' + "x" * 100


def read_page():
    return Path("out/comparison.html").read_text()


def read_players():
    """Return the samples and the sample rate of each."""
    payloads = re.findall(r'src="data:audio/flac;base64,([^"]*)"', read_page())
    return [soundfile.read(io.BytesIO(base64.b64decode(payload))) for payload in payloads]


@pytest.fixture
def run_compare(study_directory, backbone, tmp_path, monkeypatch):
    """`new` has the clips of `old`, in another format and with more noise."""
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate([NAME, "b"]):
        write_audio(Path("old", f"{name}.wav"), make_waveform(24_000, index, 0.003))
        write_audio(Path("new", f"{name}.aiff"), make_waveform(24_000, index, 0.1))

    def run(*arguments, method="ridge"):
        result = invoke_cli("compare", study_directory / method, *arguments, "--out", "out", "--backbone", backbone)
        assert result.exit_code == 0
        return result

    return run


def test_players_have_each_clip_and_its_baseline(run_compare, encoded_digests):
    assert "--no-audio" in run_compare("old", "new").stderr
    assert len(encoded_digests) == 4
    assert read_page().count("<polyline") == 4
    names = sorted([NAME, "b"], key=lambda name: read_page().index(f"{name[-9:]}, new"))
    paths = [path for name in names for path in (f"new/{name}.aiff", f"old/{name}.wav")]
    for (samples, _), path in zip(read_players(), paths, strict=True):
        np.testing.assert_allclose(samples, soundfile.read(path)[0], atol=1e-4)

    run_compare("old", "new", "--no-audio")
    assert (read_page().count("<polyline"), read_page().count("<audio"), read_players()) == (4, 0, [])


def test_unpaired_clips_and_other_heads_get_players(run_compare):
    write_audio(Path("other/c.wav"), np.stack([9 * make_waveform(96_000)] * 2, 1), 96_000)
    run_compare("old", "other", method="am")
    ((samples, rate),) = read_players()
    assert (samples.shape, rate, "<polyline" in read_page()) == ((48_000,), 48_000, False)
    assert (abs(samples) > 0.999).sum() < 3  # attenuated, not clipped


def test_long_clip_is_cut_around_its_largest_drop(run_compare, monkeypatch):
    monkeypatch.setattr(listening, "_MAX_PAGE_SAMPLES", 2 * 48_000)
    wave = make_waveform(50 * 16_000, 0, 0.003)
    write_audio(Path("clean/a.wav"), wave)
    wave[40 * 16_000 : 41 * 16_000] += np.random.default_rng(0).normal(0, 0.1, 16_000)
    write_audio(Path("burst/a.wav"), wave)
    run_compare("clean", "burst")
    (candidate, _), (baseline, _) = read_players()
    assert len(candidate) == len(baseline) == 48_000
    assert np.square(candidate - baseline).sum() == pytest.approx(16_000 * 0.1**2, rel=0.05)
    assert [points.count(",") for points in re.findall(r'points="([^"]*)"', read_page())] == [400, 400]


def test_cached_clips_need_weights_only_for_curves(run_compare, study_directory, backbone, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for system in ("old", "new"):
        extract(system, backbone, precision="fp32", frames="none")
    for checkpoint, curve_count in [(backbone, 4), (None, 0)]:
        compare(load_model(study_directory / "ridge", checkpoint), ["old", "new"], out="out")
        assert (read_page().count("<polyline"), len(read_players())) == (curve_count, 4)


def test_page_works_in_browser(run_compare, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    run_compare("old", "new")
    url = Path("out/comparison.html").rename(tmp_path / "moved.html").as_uri()
    shutil.rmtree("new")
    with playwright.sync_playwright() as driver:
        page, messages, urls = driver.chromium.launch(executable_path=chromium).new_page(), [], []
        page.on("console", lambda message: messages.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(url)
        play = "async player => { player.muted = true; await player.play(); return player.duration }"
        assert [player.evaluate(play) for player in page.locator("audio").all()] == [1.5] * 4
        assert page.locator(".example h3", has_text=NAME).count() == 1
        for width in (360, 1200):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("figure > svg").first.bounding_box()["width"] >= 640  # narrower, its text is illegible
    assert (messages, [other for other in urls if not other.startswith("data:")]) == ([], [url])
