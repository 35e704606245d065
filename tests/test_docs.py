"""The documentation's snippets run, its links resolve, and its reference pages are complete."""

import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torchrec_ext
from tests.snippets import COMMANDS, ROOT, PageRunner, read_blocks
from torchrec_ext import components
from torchrec_ext.config.base import Section
from torchrec_ext.modules.layers.autoint import AutoIntNetwork
from torchrec_ext.modules.search_layers import TargetAttentionLayer

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
# These continue from the files of the first, in this order. Every other page runs by itself.
TUTORIAL_PAGES = [
    "docs/own-log.md",
    "README.md",
    *(f"docs/{name}.md" for name in ("config", "data", "clustering", "tables", "implicit")),
    *(f"docs/{name}.md" for name in ("launching", "serving", "reports", "server", "cycle")),
]
PAGE_GROUPS = [TUTORIAL_PAGES, *([page] for page in PAGES if page not in TUTORIAL_PAGES)]
# The private classes that receive `**options`, whose arguments the reference lists instead.
OPTION_RECEIVERS = {"AutoInt": AutoIntNetwork, "RecentLayer": TargetAttentionLayer}


def write_user_files(row_count=600):
    """Simulates the files that the pages expect the reader to have."""
    generator = np.random.default_rng(1)
    user, item = generator.integers(40, size=row_count), generator.integers(40, size=row_count)
    click = (generator.random(row_count) < np.where(user % 4 == item % 4, 0.8, 0.1)).astype(int)
    time = 1_700_000_000 + 20 * 86_400 + generator.integers(86_400, size=row_count)
    log = pd.DataFrame({"user_id": user, "item_id": item, "time": time})
    log.to_csv("purchases.csv", index=False)
    watch_seconds = generator.exponential(2 + 30 * click).round(1)
    log = log.assign(click=click, watch_seconds=watch_seconds, device="web")
    log.to_csv("events-day2.csv", index=False)

    criteo = pd.DataFrame({"click": click, "count": user, "code": [f"a{i:07x}" for i in item]})
    criteo.to_csv("train.txt", sep="\t", header=False, index=False)
    criteo.drop(columns="click").to_csv("test.txt", sep="\t", header=False, index=False)

    history = generator.integers(40, size=(row_count, 5))
    gaps = generator.integers(1, 1000, size=history.shape).cumsum(1)
    lists = {"click_items": history, "click_categories": history % 4, "click_gaps": gaps}
    columns = {name: ["^".join(map(str, row)) for row in rows] for name, rows in lists.items()}
    samples = pd.DataFrame({"item_id": item, "category": item % 4, "click": click, **columns})
    samples.to_csv("samples.csv", index=False)


def list_snippet_cases():
    for pages in PAGE_GROUPS:
        languages = {language for page in pages for language, _ in read_blocks(page)} - {"text"}
        if languages:
            yield pytest.param(pages, False, id=pages[0])
        if "sh" in languages:
            marks = [pytest.mark.slow, pytest.mark.timeout(1800)]
            yield pytest.param(pages, True, id=f"{pages[0]}-full", marks=marks)


@pytest.mark.parametrize(("pages", "is_full"), list(list_snippet_cases()))
def test_snippets_run(pages, is_full, tmp_path, monkeypatch, subtests):
    monkeypatch.chdir(tmp_path)
    for directory in "configs", "examples":
        Path(directory).symlink_to(ROOT / directory)
    if pages is TUTORIAL_PAGES:
        write_user_files()
    for page in pages:
        with subtests.test(page):
            PageRunner(is_full).run_page(page)


def read_sections(page):
    """Returns the text under each heading, without its code blocks."""
    text = re.sub(r"(?ms)^```.*?^```$", "", (ROOT / page).read_text())
    parts = re.split(r"(?m)^#+ (.*)$", text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def list_code_words(text):
    """Returns the names and options in the inline code of ``text``."""
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", text))))


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_and_configs_exist(page):
    text = (ROOT / page).read_text()
    for link, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = (ROOT / page).parent / (link or Path(page).name)
        assert target.exists(), link
        if anchor:
            headings = (re.sub(r"[^\w -]", "", heading) for heading in read_sections(target))
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], link
    for config in re.findall(r"configs/[\w-]+/\w+\.yaml", text):
        assert (ROOT / config).exists()


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"]({page})" not in readme] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_command_options_are_documented(name):
    sections = read_sections("docs/cli.md")
    shared_rows = [row for row in sections["Shared options"].splitlines() if f"`{name}`" in row]
    shared = list_code_words(" ".join(row.split("|")[1] for row in shared_rows))
    documented = shared | list_code_words(sections[f"`{name}`"])
    options = {option for parameter in COMMANDS[name].params for option in parameter.opts}
    assert {option for option in options if option.startswith("--")} - documented == set()


def test_component_options_are_documented():
    names = set(inspect.signature(components.train).parameters) - {"overrides"}
    options = {f"-{name}" if len(name) == 1 else f"--{name}" for name in names}
    assert options - list_code_words(read_sections("docs/launching.md")["Options"]) == set()


def list_config_classes(parent=Section):
    for child in parent.__subclasses__():
        if child.__module__.startswith("torchrec_ext."):
            yield from (child, *list_config_classes(child))


def test_config_keys_are_documented():
    """All the keys that a class declares must be under one heading, because names recur."""
    sections = [list_code_words(text) for page in PAGES for text in read_sections(page).values()]
    missing_keys = {}
    for config_class in list_config_classes():
        keys = set(config_class.model_fields) & set(inspect.get_annotations(config_class))
        if missing := min((keys - words for words in sections), key=len):
            missing_keys[config_class.__name__] = missing
    assert missing_keys == {}


def read_signatures():
    """Returns each dotted name in the API reference's blocks, with its module and its arguments."""
    signatures = {}
    for section in re.split(r"(?m)^(?=#+ )", (ROOT / "docs/api.md").read_text()):
        heading = re.match(r"#+ `(torchrec_ext[\w.]+)`", section)
        blocks = "".join(re.findall(r"(?s)```text\n(.*?)```", section))
        for name, arguments in re.findall(r"(?ms)^([\w.]+)\((.*?)\)$", blocks):
            signatures[name] = heading[1] if heading else "torchrec_ext", arguments
    return signatures


def list_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in parameters]


def test_public_names_are_documented():
    documented = {name.partition(".")[0] for name in read_signatures()}
    assert set(torchrec_ext.__all__) - documented == set()


@pytest.mark.parametrize("name", read_signatures())
def test_api_reference_has_the_actual_signature(name):
    module, arguments = read_signatures()[name]
    expected = list_parameters(pkgutil.resolve_name(f"{module}:{name}"))
    if receiver := OPTION_RECEIVERS.get(name):
        del expected[-1]
        names = {parameter.name for parameter in expected}
        expected += [
            option.replace(kind=option.KEYWORD_ONLY)
            for option in list_parameters(receiver)
            if option.default is not option.empty and option.name not in names
        ]
    assert list_parameters(eval(f"(lambda {arguments}: None)", {"torch": torch})) == expected


def test_dotted_names_in_the_api_reference_exist():
    names = re.findall(r"`(torchrec_ext\.[\w.]+)`", (ROOT / "docs/api.md").read_text())
    assert names and all(map(pkgutil.resolve_name, names))
