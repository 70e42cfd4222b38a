"""Makes `import tutti` in this interpreter's environment mean the checkout: link_checkout.py BUILD_DIR

The package is then two folders, python/tutti and what the build generates, so an edit to a .py file needs no build.
"""

import sys
import sysconfig
from pathlib import Path

FINDER = """\
import sys
from importlib.machinery import PathFinder


class CheckoutFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, [{sources!r}]) if name == "tutti" else None
        if spec is not None:
            spec.submodule_search_locations.append({generated!r})
        return spec


sys.meta_path.insert(0, CheckoutFinder)
"""


def main() -> None:
    sources = Path(__file__).resolve().parents[1] / "python"
    generated = Path(sys.argv[1]).resolve() / "python" / "tutti"
    site = Path(sysconfig.get_path("purelib"))
    (site / "_tutti_checkout.py").write_text(FINDER.format(sources=str(sources), generated=str(generated)))
    (site / "_tutti_checkout.pth").write_text("import _tutti_checkout\n")


if __name__ == "__main__":
    main()
