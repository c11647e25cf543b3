"""The generated pages of docs/reference agree with the code."""

import inspect
import re

from anygpu import ops
from scripts import directml, reference_pages

ENTRIES = [entry for table in directml.TABLES.values() for entry in table]


def test_the_tables_are_fresh():
    for path, text in reference_pages.pages().items():
        assert path.read_text(encoding="utf-8") == text, "run `python -m scripts.reference_pages`"


def test_each_directml_operator_is_listed_once():
    names = [name for entry in ENTRIES for name in entry.names]
    assert len(names) == len(set(names)) == 177


def test_entries_name_public_functions_and_their_arguments():
    for names, functions, note in ENTRIES:
        assert functions and all(each.__name__ in ops.__all__ for each in functions), names
        arguments = {name for each in functions for name in inspect.signature(each).parameters}
        assert set(re.findall(r"`(\w+)=", note)) <= arguments, names
