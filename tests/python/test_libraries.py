"""Libraries with a fixed list of devices. `make test-models` tries the real ones."""

import importlib
import sys

import pytest

pytestmark = pytest.mark.own_pool


def test_hub_kernels_admit_tutti_and_nothing_else(tmp_path, monkeypatch):
    folder = tmp_path / "kernels" / "layer"
    folder.mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    (folder / "kernelize.py").write_text("def _validate_device_type(device):\n    raise ValueError(device)\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("kernels", "kernels.layer", "kernels.layer.kernelize"):
        monkeypatch.setitem(sys.modules, name, None)  # so that the stand-in is forgotten afterwards
        del sys.modules[name]

    module = importlib.import_module("kernels.layer.kernelize")
    module._validate_device_type("tutti")
    with pytest.raises(ValueError, match="abacus"):
        module._validate_device_type("abacus")
