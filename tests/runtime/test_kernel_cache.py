import errno
import os
import sys

import pytest
from numba.core import caching

from sufficit.runtime.jit import cache


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Write a version of a kernel, and load it as a new process would."""

    def load(version):
        path = tmp_path / "versioned.py"
        path.write_text(f"def f(): return version\nversion = {version}")
        monkeypatch.setattr(cache, "_stamps", {})
        module = type(sys)("versioned")
        monkeypatch.setitem(sys.modules, "versioned", module)
        exec(compile(path.read_text(), path, "exec"), vars(module))  # noqa: S102
        return cache.kernel(module.f)

    return load


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_upgrade_on_full_disk_does_not_load_stale_code(load_kernel, monkeypatch):
    assert load_kernel(1)() == 1
    with monkeypatch.context() as patch:
        patch.setattr(caching.IndexDataCacheFile, "_save_data", raise_disk_full)
        assert load_kernel(2)() == 2
    assert load_kernel(2)() == 2
    assert (reloaded := load_kernel(2))() == 2 and reloaded.stats.cache_hits


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_damaged_cache_is_rewritten(load_kernel, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(caching.config, "CACHE_DIR", str(tmp_path))
    assert load_kernel(1)() == 1
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    assert load_kernel(1)() == 1
    assert (reloaded := load_kernel(1))() == 1 and reloaded.stats.cache_hits


def test_kernel_runs_without_writable_directory(load_kernel, monkeypatch):
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_disk_full)
    assert load_kernel(1)() == 1


@pytest.mark.parametrize("has_cache_dir", [False, True])
@pytest.mark.parametrize("is_user_cache_writable", [False, True])
def test_read_only_cache_is_loaded(
    load_kernel, tmp_path, monkeypatch, has_cache_dir, is_user_cache_writable
):
    user_cache = tmp_path / "user"
    monkeypatch.setattr(caching.config, "CACHE_DIR", str(tmp_path / "set") if has_cache_dir else "")
    monkeypatch.setattr(caching.UserWideCacheLocator, "get_cache_path", lambda _: str(user_cache))
    assert load_kernel(1)() == 1

    def ensure_cache_path(locator):
        if not (is_user_cache_writable and isinstance(locator, caching.UserWideCacheLocator)):
            raise PermissionError(errno.EROFS, os.strerror(errno.EROFS))
        user_cache.mkdir(exist_ok=True)

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", ensure_cache_path)
    assert (reloaded := load_kernel(1))() == 1 and reloaded.stats.cache_hits
    assert load_kernel(2)() == 2
