"""`benchmarks.interfaces` times every command and every documented Python function."""

import ast
import re
import shlex

import calmos_cache
from benchmarks.interface_jobs import ALL_JOBS
from calmos_cache.cli import main
from scripts.reference import PAGE

COMMAND_LINES = [shlex.split(job.arguments) for job in ALL_JOBS if job.arguments]


def test_every_command_has_a_job():
    assert {name for name, *_ in COMMAND_LINES} == set(main.commands)


def test_every_dry_run_has_a_job():
    expected = {
        name for name, command in main.commands.items() if any("--dry-run" in item.opts for item in command.params)
    }
    assert {name for name, *arguments in COMMAND_LINES if "--dry-run" in arguments} == expected


def test_every_option_of_a_job_exists():
    for name, *arguments in COMMAND_LINES:
        options = {option for parameter in main.commands[name].params for option in parameter.opts}
        assert {argument for argument in arguments if argument.startswith("--")} <= options


def test_every_public_name_and_documented_method_has_a_job():
    nodes = [node for job in ALL_JOBS if job.statement for node in ast.walk(ast.parse(job.statement))]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    assert set(calmos_cache.__all__) - names == {"CalmosError"}

    methods = set(re.findall(r"^\*\*`\w+\.(\w+)\(", PAGE.read_text(encoding="utf-8"), re.MULTILINE))
    assert "predict" in methods
    assert methods <= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
