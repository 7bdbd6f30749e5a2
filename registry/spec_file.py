"""Reading a spec from a JSON or YAML file."""

from typing import Any

from pydantic import ValidationError

from unshard.arch import Spec, UnshardError
from unshard.arch.language.spec import check_version
from unshard.converters.files.yaml_files import read_yaml
from unshard.converters.findings import about
from unshard.converters.storage.inputs import MOST_SETTINGS_ITEMS, read_json
from unshard.converters.storage.paths import Location, place
from unshard.registry.lookup import get_spec
from unshard.registry.plugins import registry


def load_spec(path: Location) -> Spec:
    """Read a spec file, and return its `Spec`.

    The file holds the fields of a `Spec`. If it has `extends`, it holds the arguments of `derive`
    for the architecture that it names.

    Args:
        path: A `.json` file, or any other name for YAML, on a disk or at a URL.

    Example:
        convert("run/iter_0001000", "model", arch=load_spec("phi3.yaml"))
    """
    file = place(path)
    if not file.exists():
        raise UnshardError(f"the spec file {file} does not exist.")
    fields = (
        read_json(file, MOST_SETTINGS_ITEMS) if file.suffix.lower() == ".json" else read_yaml(file)
    )
    registry()  # Plugins may define the rule kinds that it uses.
    with about(file):
        try:
            return _spec(fields)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise UnshardError(*faults) from None
        except RecursionError:
            raise UnshardError("it contains itself. Write each part out.") from None
        except (TypeError, ValueError) as error:
            raise UnshardError(str(error)) from None


def _spec(written: dict[str, Any]) -> Spec:
    fields = _with_parts(written)
    check_version(fields.pop("format_version", 1))
    if (parent := fields.pop("extends", None)) is None:
        return Spec.model_validate(fields)
    without = fields.pop("without", None) or []
    if not isinstance(without, list) or not all(type(n) is str for n in [*fields, *without]):
        raise UnshardError("`without` is a list of names, and every field's name is text.")
    return get_spec(str(parent)).derive(fields.pop("name", ""), without=tuple(without), **fields)


def _with_parts(written: dict[str, Any]) -> dict[str, Any]:
    """Resolve the `spec` of each part, which is a registered name or has a spec file's form."""

    def resolved(part: Any) -> Any:
        spec = part.get("spec") if isinstance(part, dict) else None
        if not isinstance(spec, str | dict):
            return part
        return part | {"spec": get_spec(spec) if isinstance(spec, str) else _spec(spec)}

    fields = dict(written)
    if "text" in fields:
        fields["text"] = resolved(fields["text"])
    if isinstance(fields.get("parts"), list):
        fields["parts"] = list(map(resolved, fields["parts"]))
    if isinstance(fields.get("namings"), list):
        fields["namings"] = [
            _with_parts(n) if isinstance(n, dict) else n for n in fields["namings"]
        ]
    return fields
