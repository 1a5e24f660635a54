import hashlib
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.samples import bigtom_row, write_bigtom
from tomlens import TomlensError, read_benchmark
from tomlens.stories.benchmarks.downloads import SOURCES, Source


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("name", SOURCES)
def test_the_pinned_hashes_are_the_published_files(data, name):
    assert {f: digest(next(data(name).rglob(f))) for f in SOURCES[name].files} == SOURCES[
        name
    ].files


@pytest.fixture(params=["", "/all.zip"])
def served(request, tmp_path, monkeypatch):
    """A small BigToM, pinned on a loopback server. Gives its publisher, and the paths asked for."""
    requests, site = [], tmp_path / "site"
    site.mkdir()

    def publish(rows):
        path = write_bigtom(site / "bigtom.csv", map(bigtom_row, rows))
        with zipfile.ZipFile(site / "all.zip", "w") as archive:
            archive.write(path, "data/bigtom.csv")
            archive.writestr("../unpinned.txt", "never unpacked")
        return path

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=site))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}{request.param}"
    monkeypatch.setitem(SOURCES, "bigtom", Source(url, {"bigtom.csv": digest(publish(range(3)))}))
    monkeypatch.setenv("TOMLENS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield publish, requests
    server.shutdown()
    server.server_close()


def test_a_download_is_cached_and_a_damaged_cache_is_mended(served, tmp_path):
    expected = list(read_benchmark("bigtom", tmp_path / "site"))
    assert list(read_benchmark("bigtom")) == list(read_benchmark("bigtom")) == expected
    assert len(served[1]) == 1
    (tmp_path / "cache" / "bigtom" / "bigtom.csv").write_text("damaged")
    assert list(read_benchmark("bigtom")) == expected
    assert not list(tmp_path.rglob("unpinned.txt"))


def test_a_changed_or_missing_download_is_refused_and_not_kept(served, tmp_path):
    served[0]([9])
    with pytest.raises(TomlensError, match="hash is not the pinned one"):
        read_benchmark("bigtom")
    for file in (tmp_path / "site").iterdir():
        file.unlink()
    with pytest.raises(TomlensError, match=r"404.*give its path"):
        read_benchmark("bigtom")
    assert not list((tmp_path / "cache").rglob("*.*"))
