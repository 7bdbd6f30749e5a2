"""A spec as a JSON or YAML file."""

from os import PathLike
from pathlib import Path

from pydantic import ValidationError

from unshard.arch import Spec, UnshardError
from unshard.converters.files.disk import read_json, read_yaml
from unshard.converters.problems import about
from unshard.registry.lookup import get_spec
from unshard.registry.plugins import registry

FORMAT_VERSION = 1


def load_spec(path: str | PathLike[str]) -> Spec:
    """Reads a spec file: a `Spec`'s fields, or with `extends`, the arguments of `derive`."""
    file = Path(path)
    if not file.exists():
        raise UnshardError(f"the spec file {file} does not exist.")
    fields = read_json(file) if file.suffix.lower() == ".json" else read_yaml(file)
    registry()  # Plugins may define the rule kinds that it uses.
    with about(file):
        version = fields.pop("format_version", FORMAT_VERSION)
        if type(version) is not int or version != FORMAT_VERSION:
            raise UnshardError(
                f"its format_version is {version!r}, and this unshard reads the number "
                f"{FORMAT_VERSION}. Upgrade unshard, or correct the file."
            )
        try:
            if (parent := fields.pop("extends", None)) is None:
                return Spec.model_validate(fields)
            without = fields.pop("without", None) or []
            if not isinstance(without, list) or not all(
                type(n) is str for n in [*fields, *without]
            ):
                raise UnshardError("`without` is a list of names, and every field's name is text.")
            name = fields.pop("name", "")
            return get_spec(str(parent)).derive(name, without=tuple(without), **fields)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise UnshardError(*faults) from None
        except (TypeError, ValueError) as error:
            raise UnshardError(str(error)) from None
