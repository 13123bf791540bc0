import pytest

from otter.runtime import source, syntax
from otter.runtime.installation import PACKAGE_DIRECTORY


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def edit_source(monkeypatch):
    """Return a function that makes the digests see `new` for `old` in a file. With no file, it undoes all."""
    shipped = syntax.scan_package()
    modules = dict(shipped)
    monkeypatch.setattr(source, "scan_package", lambda: modules)

    def edit(name=None, old="", new=""):
        if name:
            text = (PACKAGE_DIRECTORY.parent / name).read_text()
            assert old in text
            edited = text.replace(old, new) if old else f"{text}\n{new}\n"
            modules[name] = syntax.scan_module(edited.encode(), name.rpartition("/")[0].replace("/", "."))
        else:
            modules.update(shipped)
        source.get_source.cache_clear()

    yield edit
    source.get_source.cache_clear()
