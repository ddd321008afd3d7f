"""Renders the Jinja templates in templates/. Values are escaped, so users' text stays text."""

import re
import zlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from jfmerge.compute.kernel_cache import cache_folder, read_code, save_code
from jfmerge.records.checks import size_text
from jfmerge.report.text import number, printable

if TYPE_CHECKING:
    from jinja2 import Environment
    from jinja2.bccache import Bucket

_SUBSCRIPT = re.compile(r"(?<!\S)(R|CC)_(merge|meas|pim|anom|free|work|iso|disp)(?=$|[\s,;])")


def render(template: str, *folders: Path, **values: object) -> str:
    """Returns a rendered template. `folders` hold another library's templates for it to extend."""
    return _environment(folders).get_template(template).render(values)


@cache
def _environment(folders: tuple[Path, ...]) -> "Environment":
    # Imported here, since most commands that import this package print only text.
    from jinja2 import BytecodeCache, Environment, FileSystemLoader, StrictUndefined, __version__
    from markupsafe import Markup, escape

    def subscripts(text: str) -> Markup:
        """Escapes the text, and sets the ending of a name such as R_meas as a subscript."""
        return Markup(_SUBSCRIPT.sub(r"\1<sub>\2</sub>", str(escape(text))))

    class CompiledTemplates(BytecodeCache):
        """Keeps them with the kernels. Compiling takes a fortieth of a small job's time."""

        # Jinja itself compares the template's source and the version of Python.
        settings = zlib.crc32(Path(__file__).read_bytes() + __version__.encode())

        def load_bytecode(self, bucket: "Bucket") -> None:
            if code := read_code(cache_folder() / f"template_{bucket.key}_{self.settings}"):
                bucket.bytecode_from_string(code)

        def dump_bytecode(self, bucket: "Bucket") -> None:
            save_code(f"template_{bucket.key}_{self.settings}", bucket.bytecode_to_string())

    environment = Environment(
        bytecode_cache=CompiledTemplates(),
        loader=FileSystemLoader([Path(__file__).with_name("templates"), *folders]),
        autoescape=True,
        undefined=StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": size_text,
        "number": number,
        "duration": _duration,
        "printable": printable,
        "subscripts": subscripts,
    }
    return environment


def _duration(seconds: float) -> str:
    # The clocks of two machines may differ.
    seconds = max(seconds, 0)
    if seconds < 60:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
