"""The manual's examples run, its names and links exist, and its reference is current.

Each page runs after the README's commands, on generated corpora, with a tiny model for every Hugging Face id.
`text` blocks hold output, and are not run.
"""

import re
import shlex
import shutil
import subprocess
from importlib import import_module
from pathlib import Path
from string import Template

import huggingface_hub
import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import calmos_cache
from calmos_cache import extract, probe
from calmos_cache.cli import main
from calmos_cache.common.method_titles import METHOD_TITLES
from calmos_cache.models.location import PRETRAINED_NAMES
from scripts import reference
from tests.studies.conftest import small_models
from tests.support import write_corpus

__all__ = ["small_models"]

REPOSITORY = Path(__file__).parent.parent
README = REPOSITORY / "README.md"
PAGES = [README, *sorted(REPOSITORY.glob("docs/**/*.md"))]
CROSS_VALIDATED_CORPORA = ["brspeech-sample", "codec-mushra", "p835-noise"]
CORPORA = ["bvcc", "somos", "urgent2024", "singmos", "tmhint-qi", "brspeechmos", "mushra", *CROSS_VALIDATED_CORPORA]
# Replacements for hardware that a test machine lacks. Dask is tested separately.
SUBSTITUTIONS = {"cuda:all": "cpu", "--scheduler tcp://HOST:8786": "", "/corpora": "."}
SUBSTITUTIONS["calmos_cache/demo/speech"] = "audio"
SUBSTITUTIONS["examples/"] = f"{REPOSITORY}/examples/"
OTHER_PROGRAMS = {"dask", "rsync", "hf"}


def get_page_name(page):
    return page.relative_to(REPOSITORY).with_suffix("").as_posix().removeprefix("docs/")


parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=get_page_name)


def find_code_blocks(page, *languages):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in blocks if language in languages]


def run_line(line, variables):
    for original, replacement in SUBSTITUTIONS.items():
        line = line.replace(original, replacement)
    tokens = shlex.split(Template(line).substitute(variables), comments=True)
    while tokens and "=" in tokens[0]:
        variables.update([tokens.pop(0).split("=")])
    program, *arguments = tokens or [None]
    if program == "calmos-cache":
        epoch_limit = ["--epochs", "1"] * (arguments[0] in ("probe", "finetune", "run"))
        result = CliRunner().invoke(main, arguments + epoch_limit, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"
    elif program == "make":
        assert f"\n{arguments[0]}:" in (REPOSITORY / "Makefile").read_text()
    elif program == "python":  # a benchmark, which takes minutes
        if command := getattr(import_module(arguments[1]).main, "make_context", None):
            command("benchmark", arguments[2:])
    elif program in ("printf", "sed"):
        subprocess.run(line, shell=True, check=True)
    else:
        assert program in {None, *OTHER_PROGRAMS}


def run_page(page):
    namespace, variables = {}, dict.fromkeys(["SPEECH", "LONGER_SPEECH", "PRETRAINING"], "bvcc")
    for language, code in find_code_blocks(page, "sh", "python", "toml"):
        if language == "python":
            exec(code, namespace)
        elif language == "toml":
            Path("example.toml").write_text(code)
            run_line("calmos-cache run example.toml --data . --out runs/example --dry-run", {})
        else:
            for line in code.replace("\\\n", "").splitlines():
                run_line(line, variables)
    return namespace


@pytest.fixture(scope="module")
def mock_hub(get_backbone_directory):
    directory = get_backbone_directory("wav2vec2-stable")

    def download_file(hub_id, file, **options):
        return str(directory / file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(directory / "empty"))  # hides real downloads
        patch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments, **options: None)
        patch.setattr(huggingface_hub, "hf_hub_download", download_file)
        patch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: next(Path("runs/first/models").iterdir()))
        patch.setenv("CALMOS_CACHE_DIR", "cache")
        yield


def create_pretrained_substitutes():
    """The pretrained models accept only the real backbone. Local directories of their names take precedence."""
    extract(write_corpus(Path("pretraining"), 20, seed=99), "w2v-bert-2.0", cache="pretraining/cache", frames="none")
    probe("pretraining", method="linear", cache="pretraining/cache", out="pretraining/run")
    for name in PRETRAINED_NAMES:
        shutil.copytree(next(Path("pretraining/run/models").iterdir()), name)
    shutil.rmtree("pretraining")


def write_named_corpus(name, seed):
    is_cross_validated = name in CROSS_VALIDATED_CORPORA
    clip_count, system_count = (24, 8) if is_cross_validated else (6, 2)
    table = write_corpus(Path(name), clip_count, system_count, seed, has_split=not is_cross_validated)
    mos = pl.col("mos") + pl.int_range(pl.len()) / 100  # distinct, so that SRCC is defined within a system
    targets = {"SIG": mos + 0.2, "BAK": 6 - mos, "OVRL": mos} if name == "p835-noise" else {}
    pl.read_csv(table).with_columns(mos, language=pl.lit("en"), **targets).write_csv(table)


def write_label_changes():
    """Write a correction, and move two clips of p835-noise to a second table."""
    labels = pl.read_csv("p835-noise/labels.csv")
    labels.head(-2).write_csv("p835-noise/labels.csv")
    labels.tail(2).write_csv("p835-noise/more.csv")
    labels.head(1).select("path", OVRL=4.25).write_csv("fixes.csv")


def write_predictions(corpus, path, **options):
    pl.read_csv(f"{corpus}/labels.csv").select("path", prediction=0.9 * pl.col("mos")).write_csv(path, **options)


@pytest.fixture(scope="module")
def readme_directory(mock_hub, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("manual"))
        write_corpus(directory / "corpus", 40)
        for name in ("new-audio", "audio", "old", "new"):
            shutil.copytree(directory / "corpus/wav", name)
        create_pretrained_substitutes()
        run_page(README)
        for seed, name in enumerate(CORPORA, 1):
            write_named_corpus(name, seed)
        write_predictions("bvcc", "utmos.csv")
        write_predictions("bvcc", "answer.txt", include_header=False)
    return directory


@pytest.fixture
def working_directory(readme_directory, small_models, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(readme_directory, tmp_path / "work"))
    monkeypatch.delenv("CALMOS_CACHE_DIR")


def test_readme_commands_create_documented_files(readme_directory):
    documented_paths = set(re.findall(r"runs/[\w/.-]+\w", README.read_text()))
    assert documented_paths and all((readme_directory / path).exists() for path in documented_paths)


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if find_code_blocks(page, "sh", "python")], ids=get_page_name
)
def test_page_examples_run(page, working_directory):
    if get_page_name(page) == "studies":  # this page assumes a populated cache
        extract(["bvcc", "somos"], "w2v-bert-2.0", frames="none")
    elif get_page_name(page) == "guides/training":  # the tiny backbone is cached under another name
        shutil.rmtree("cache")
    elif get_page_name(page) == "guides/sharing":
        write_label_changes()
    run_page(page)


def test_h5py_example_reads_same_means(working_directory):
    features = run_page(REPOSITORY / "docs/python.md")["features"]
    means = run_page(REPOSITORY / "docs/formats.md")["means"]
    np.testing.assert_array_equal([means[digest] for digest in features.clips["digest"]], features.mean)


def get_flags(*commands):
    return {flag for command in commands for option in command.params for flag in option.opts if flag[:2] == "--"}


@parametrize_pages
def test_documented_options_exist(page):
    text = page.read_text()
    for command, arguments in re.findall(r"calmos-cache ([a-z]+) (-[^`\n]*|[A-Z[][^`\n]*)", text):
        assert set(re.findall(r"--[\w-]+", arguments)) <= get_flags(main.commands[command]), f"{command} {arguments}"
    external_flags = {"--help", "--pretrained", "--array", "--index-url"}  # of click, the benchmarks, SLURM and pip
    assert set(re.findall(r"`(--[\w-]+)", text)) <= get_flags(*main.commands.values()) | external_flags


@parametrize_pages
def test_documented_python_names_exist(page):
    for name in re.findall(r"(?<![\w/])calmos_cache\.(\w+)", page.read_text()):
        assert name in calmos_cache.__all__ or import_module(f"calmos_cache.{name}")


def test_reference_is_current():
    assert reference.PAGE.read_text() == reference.generate_page(), "Run `make reference`."


def test_reference_has_every_option_and_public_name():
    sections = dict(
        re.findall(r"^### (\S+)\n(.*?)(?=^##+ [a-z]|\Z)", reference.generate_page(), re.DOTALL | re.MULTILINE)
    )
    assert set(sections) == {*main.commands, *(f"calmos_cache.{name}" for name in calmos_cache.__all__)}
    for name, command in main.commands.items():
        assert get_flags(command) <= set(re.findall(r"--[\w-]+", sections[name])), name


def test_concepts_page_has_every_method():
    rows = re.findall(r"^\| `([\w-]+)` \| (.*?) \|", (REPOSITORY / "docs/concepts.md").read_text(), re.MULTILINE)
    assert dict(rows) == METHOD_TITLES


@pytest.mark.parametrize("name", ["predictions.csv", "comparisons.csv"])
def test_documented_columns_equal_csv_header(name, readme_directory):
    header = (readme_directory / "runs/first" / name).read_text().partition("\n")[0]
    assert f"| `{name}` | `{header}` |" in (REPOSITORY / "docs/studies.md").read_text()


def test_architecture_page_names_existing_modules():
    text = (REPOSITORY / "docs/architecture.md").read_text()
    items = re.findall(r"^- \*\*`(\w+)/`(.*(?:\n  .*)*)", text, re.MULTILINE)
    paths = [f"{package}/{file}" for package, item in items for file in re.findall(r"\w+\.py", item)]
    assert paths and not [path for path in paths if not (REPOSITORY / "calmos_cache" / path).exists()]


def test_readme_links_to_every_page():
    linked_pages = {REPOSITORY / path for path in re.findall(r"\]\((docs/[\w/]+\.md)", README.read_text())}
    assert linked_pages == set(PAGES[1:])


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY / "CHANGELOG.md"], ids=get_page_name)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}, (file, anchor)
