"""The manual's examples run, and give what their comments state.

Each page runs from top to bottom in a directory that holds a rendered `corpus`. A comment after a statement
may begin with Python literals, separated by commas. They are then the values that the statement prints or
assigns, in order; for an array, a tuple is its shape. A decimal is right to its last digit.
"""

import ast
import doctest
import re
import shlex
import shutil
import tokenize
from importlib import import_module
from io import StringIO
from itertools import takewhile
from pathlib import Path

import pytest
import torch

from lipspline.data.render import render_recording, write_corpus
from lipspline.data.video import write_video

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\$ )?(?:bash scripts/run\.sh )?lipspline (.*)", re.MULTILINE)
LITERAL = r"""\([-\d, ]*\)|\[[^]]*\]|"[^"]*"|'[^']*'|(?:-?\d+(?:\.\d+)?|True|False|None)(?=$|[,;:])"""
EXPECTED_VALUES = re.compile(rf"# ((?:{LITERAL})(?:, (?:{LITERAL}))*)(?=$|[,;: ])")
SHAPE = re.compile(r"\(\d+,[\d, ]*\)")


def iter_examples(page):
    """Python blocks and lipspline commands. Commands with a $VARIABLE need data or machines of one's own."""
    for language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            yield text
        elif language in ("console", "bash", "sh"):
            for line in COMMAND.findall(text.replace("\\\n", " ")):
                if "$" not in line:
                    yield list(
                        takewhile(lambda word: word not in ("|", ">"), shlex.split(line, comments=True))
                    )


def matches_expected(actual, expected):
    if isinstance(expected, tuple) and getattr(actual, "shape", ()):
        return tuple(actual.shape) == expected
    actual = actual.tolist() if hasattr(actual, "tolist") else actual
    if isinstance(expected, tuple | list):
        return len(actual) == len(expected) and all(map(matches_expected, actual, expected))
    if isinstance(expected, float):
        return round(actual, len(repr(expected).partition(".")[2])) == expected
    return actual == expected


def check_expected(actual, expected, line):
    assert len(actual) >= len(expected) and all(map(matches_expected, actual, expected)), (
        f"{line}\ngives {[getattr(value, 'shape', None) or value for value in actual]}"
    )


class CheckInserter(ast.NodeTransformer):
    """Adds a call of `check_expected` to each statement whose comment states something."""

    def __init__(self, source):
        tokens = tokenize.generate_tokens(StringIO(source).readline)
        self.comments = {token.start[0]: token for token in tokens if token.type == tokenize.COMMENT}

    def visit_Assign(self, node):
        target = node.targets[0]
        return self.append_check(node, target.elts if isinstance(target, ast.Tuple) else [target], [node])

    def visit_Expr(self, node):
        prints = isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == "print"
        return self.append_check(node, node.value.args if prints else [node.value], [])

    def append_check(self, node, values, before):
        comment = self.comments.get(node.end_lineno)
        if not (comment and (expected := EXPECTED_VALUES.match(comment.string))):
            return node
        del self.comments[node.end_lineno]
        call = f"check_expected([{', '.join(map(ast.unparse, values))}], [{expected[1]}], {comment.line!r})"
        return [*before, *ast.parse(call).body]


def run_block(source, names, page):
    checks = CheckInserter(source)
    tree = checks.visit(ast.parse(source))
    unchecked = [comment.line for comment in checks.comments.values() if SHAPE.search(comment.string)]
    assert not unchecked, "begin the comment with the shape, so that it is checked"
    names["check_expected"] = check_expected
    exec(compile(tree, f"{page}, {source.splitlines()[0]}", "exec"), names)


@pytest.mark.parametrize(
    ("line", "correct", "wrong"),
    [
        ("x = torch.zeros(2, 3)", "(2, 3), all zero", "(3, 2), all zero"),
        ("x, y = torch.zeros(2), torch.ones(2)", "(2,), [1, 1]", "(2,), [1, 2]"),
        ("print(torch.zeros(2, 3).shape, 2 / 3)", "(2, 3), 0.67", "(2, 3), 0.66"),
        ("for x in 'aa':\n    x.upper()", '"A"', '"a"'),
        ("x = torch.zeros(2, 3)", "2 clips", "of the shape (2, 3)"),
    ],
)
def test_what_a_comment_states_is_checked(line, correct, wrong):
    run_block(f"{line}  # {correct}\n", {"torch": torch}, "page")
    with pytest.raises(AssertionError):
        run_block(f"{line}  # {wrong}\n", {"torch": torch}, "page")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("docs")
    write_corpus(directory, speakers=3, words=3, takes=6)
    return directory


@pytest.mark.parametrize(
    "page",
    [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if any(iter_examples(page))],
    ids=lambda page: page.name,
)
def test_page(page, corpus, cli, quick_studies):
    shutil.copytree(corpus, "corpus")
    write_video("recording.mp4", render_recording(["three", "one", "two"]))
    names = {"__name__": "__main__"}
    for example in iter_examples(page):
        if isinstance(example, str):
            run_block(example, names, page.name)
        else:
            matches = (sorted(Path().glob(word)) if "*" in word else [] for word in example)
            cli(*(each for word, actual in zip(example, matches, strict=True) for each in actual or [word]))


@pytest.mark.parametrize(
    "name",
    [
        ".".join(file.relative_to(ROOT).with_suffix("").parts)
        for file in sorted(ROOT.glob("lipspline/**/*.py"))
        if ">>> " in file.read_text(encoding="utf-8")
    ],
)
def test_docstrings(name):
    failed, attempted = doctest.testmod(import_module(name), extraglobs={"torch": torch})
    assert attempted and not failed


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_to_existing_files_and_headings():
    broken_links = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        text = BLOCK.sub("", page.read_text(encoding="utf-8"))
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []
