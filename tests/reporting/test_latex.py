import string

from calmos_cache.reporting.latex import Row, Table, escape_breakable, render_heading, render_tables
from tests.reporting.support import compile_document, needs_pdflatex

pytestmark = needs_pdflatex
LATIN_LETTERS = "".join(map(chr, range(0xA0, 0x250)))
NAMES = [
    *(f"{character}x{character}" for character in string.punctuation),
    *[
        "a--b---c",
        "!`?`''",
        "\\input{/nonexistent}",
        "^^5c",
        "a\n\nb\x00\x1b\u202e\udc80",
        "语音 Жук 😀",
        "e\u0301\u0301",
    ],
    LATIN_LETTERS,
]


def test_any_name_compiles_and_stays_text(tmp_path):
    rows = [Row("[section]", name, ["1"]) for name in NAMES]
    table = Table(escape_breakable("#$%&_{}~^\\ caption\n\n语"), [render_heading("[*&")], rows, is_wide=False)
    text = compile_document(tmp_path, render_tables([table], "names"))
    expected = ["\\input{/nonexistent}", "a--b---c", "<x<", ">x>", "|x|", '"x"', "[x[", "*x*", "#x#", "%x%", "&x&"]
    for name in [*expected, "a\\n\\nb\\x00", "[U+8BED][U+97F3]", "(Continued.)"]:
        assert name in text


def test_long_and_wide_table_fits_a_column(tmp_path):
    rows = [Row(f"section {index // 7}", f"row{index}row " + "W" * 60, ["0.123"] * 4) for index in range(40)]
    table = Table(escape_breakable("x" * 200), [render_heading("W" * 40)] * 4, rows, is_wide=False)
    text = compile_document(tmp_path, r"\sloppy" + render_tables([table], "long"), options="twocolumn")
    assert all(f"row{index}row" in text for index in range(40))
