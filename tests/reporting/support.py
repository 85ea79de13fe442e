import shutil
import subprocess

import pytest

needs_pdflatex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and poppler on the PATH"
)


def run_program(*command, directory=None):
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace", timeout=120)
    assert process.returncode == 0, process.stdout[-2000:]
    return process.stdout


def compile_document(directory, body, packages="booktabs,graphicx", options="onecolumn"):
    """Return the text of the pages. Raise AssertionError if anything exceeds the page."""
    preamble = rf"\documentclass[{options}]{{article}}\usepackage{{{packages}}}"
    (directory / "paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}", encoding="utf-8")
    log = run_program("pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex", directory=directory)
    assert "Float too large" not in log
    assert "Overfull" not in log
    return run_program("pdftotext", "-layout", "paper.pdf", "-", directory=directory)
