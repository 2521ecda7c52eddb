"""The OpInfo-style entries of all families."""

import runpy

from . import ROOT

ENTRIES = [
    entry
    for path in sorted(ROOT.glob("test/*/opinfo_entries.py"))
    for entry in runpy.run_path(str(path))["ENTRIES"]
]
