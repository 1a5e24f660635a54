"""The Chromium that draws figures and pages in tests."""

import shutil

import pytest

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
needs_browser = pytest.mark.skipif(not CHROMIUM, reason="needs Chrome or Chromium")
