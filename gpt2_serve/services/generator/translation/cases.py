"""Reads a JSON schema as a list of cases, with no `$ref`, `allOf`, `anyOf` or `oneOf` at their top.

A value is valid if it fits one case, and it fits a case if it is valid under each of that case's parts. A
choice of `oneOf` becomes a case with the part `{"not": the other choices}`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce
from itertools import product
from operator import and_
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from gpt2_serve.services.generator.translation.formats import FORMATS

Schema = dict[str, Any] | bool
Parts = list[dict[str, Any]]
TYPES = {"null", "boolean", "integer", "number", "string", "array", "object"}
COUNTS = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"]
UNSUPPORTED = ["if", "then", "else", "contains", "minContains", "maxContains", "$dynamicRef", "$recursiveRef"]
UNSUPPORTED += ["dependencies", "dependentRequired", "dependentSchemas"]
UNSUPPORTED += ["unevaluatedItems", "unevaluatedProperties"]
# The keywords that constrain a value, with the types of their own values. Any other keyword annotates.
KEYWORDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(COUNTS, (int,)),
    **dict.fromkeys(["minimum", "maximum", "multipleOf"], (int, float)),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], (int, float, bool)),
    **dict.fromkeys(["$ref", "pattern", "format"], (str,)),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"], (list,)),
    **dict.fromkeys(["properties", "patternProperties"], (dict,)),
    **dict.fromkeys(["additionalProperties", "additionalItems", "propertyNames", "not"], (dict, bool)),
    **dict.fromkeys(["const", *UNSUPPORTED], (dict, list, str, int, float, bool, type(None))),
    "type": (str, list),
    "items": (dict, bool, list),
    "uniqueItems": (bool,),
}
PYDANTIC_DECIMAL = "^(?!^[-+.]*$)[+-]?0*"


class Cases:
    def __init__(self, root: dict[str, Any]) -> None:
        draft = specification_with(str(root.get("$schema")), default=DRAFT202012)
        self._root = root
        self._resolver = Registry().resolver_with_root(draft.create_resource(root))
        formats = FormatChecker(())
        formats.checkers |= Draft202012Validator.FORMAT_CHECKER.checkers
        for name, regex in FORMATS.items():
            formats.checks(name)(partial(_has_format, regex))
        # With a registry, it fetches no other document.
        self._validator = Draft202012Validator(root, format_checker=formats, registry=Registry())

    def of(self, schemas: list[Schema]) -> list[Parts]:
        """The cases of a value that is valid under all of the schemas."""
        return [[part for parts in each for part in parts] for each in product(*map(self._of_one, schemas))]

    def is_valid(self, value: Any, schemas: Parts | list[Schema]) -> bool:
        return all(self._validator.evolve(schema=schema).is_valid(value) for schema in schemas)

    def listed(self, parts: Parts) -> list[Any] | None:
        """The values that fit a case, if it lists them."""
        for part in parts:
            if "const" in part or "enum" in part:
                values = [part["const"]] if "const" in part else part["enum"]
                rest = {key: value for key, value in part.items() if key != "enum" or "const" in part}
                others = [rest if each is part else each for each in parts]
                return [value for value in values if self.is_valid(value, others)]
        return None

    def _of_one(self, schema: Schema) -> list[Parts]:
        if isinstance(schema, bool):
            return [[]] if schema else []
        own = self._checked(schema)
        factors: list[list[Parts]] = []
        for keyword in schema:  # in their order, which is that of an object's keys
            if keyword == "$ref":
                factors.append(self._of_one(self._target(own.pop(keyword))))
            elif keyword == "allOf":
                factors.append(self.of(own.pop(keyword)))
            elif keyword == "anyOf":
                factors.append(
                    [case for each in _decimal_as_number(own.pop(keyword)) for case in self.of([each])]
                )
            elif keyword == "oneOf":
                factors.append(list(self._one_of(own.pop(keyword))))
            elif keyword == "properties":
                factors.append([[own]])
        match schema:
            case {"discriminator": {"propertyName": str(tag)}}:  # pydantic needs it, even if it has a default
                factors.append([[{"required": [tag]}]])
        if own and "properties" not in own:
            factors.append([[own]])
        return [[part for parts in each for part in parts] for each in product(*factors)]

    def _one_of(self, choices: list[Schema]) -> Iterator[Parts]:
        """Leaves out of each `not` the choices whose tags differ, which saves a proof for each pair."""
        cases = [self._of_one(choice) for choice in choices]
        tags = [_tags(each[0]) if len(each) == 1 else {} for each in cases]
        tagged, holders = defaultdict(set), defaultdict(set)
        for index, own in enumerate(tags):
            for key, values in own.items():
                tagged[key].add(index)
                for value in values:
                    holders[key, value].add(index)
        everyone = set(range(len(choices)))
        untagged = {key: everyone - indexes for key, indexes in tagged.items()}
        for index, own in enumerate(tags):
            alike = (untagged[key].union(*(holders[key, value] for value in own[key])) for key in own)
            rivals = [choices[each] for each in sorted(reduce(and_, alike, everyone)) if each != index]
            exclusion: Parts = [{"not": {"anyOf": rivals}}] if rivals else []
            yield from (case + exclusion for case in cases[index])

    def _target(self, reference: str) -> Any:
        try:
            return self._resolver.lookup(reference).contents
        except Unresolvable:
            raise ValueError(f"the $ref {reference} is not in this schema") from None

    def _checked(self, schema: Any) -> dict[str, Any]:
        """The keywords that constrain, as the latest draft spells them."""
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be an object, true or false, not {json.dumps(schema)}")
        has_own_id = schema is not self._root and re.match("[^#]", str(schema.get("$id", "")))
        if has_own_id and '"$ref": "#' in json.dumps(schema):
            raise ValueError("a $ref under an inner $id cannot be followed. Move its target to the top $defs")
        own = {keyword: value for keyword, value in schema.items() if keyword in KEYWORDS}
        if isinstance(own.get("required"), bool) and own.get("type", "object") != "object":
            del own["required"]  # draft 3's, which many tools' schemas still have
        for keyword, value in own.items():
            if (
                type(value) not in KEYWORDS[keyword]
                or (keyword in COUNTS and value < 0)
                or (keyword == "required" and not all(isinstance(key, str) for key in value))
                or (keyword == "type" and not set(map(str, _names(value))) <= TYPES)
            ):
                raise ValueError(f"{keyword} cannot be {json.dumps(value)}")
        rest = own.pop("additionalItems", True)
        if isinstance(own.get("items"), list):
            own |= {"prefixItems": own["items"], "items": rest}
        for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(own.get(exclusive), bool) and own.pop(exclusive) and inclusive in own:
                own[exclusive] = own.pop(inclusive)
        return own


def types_of(parts: Parts) -> set[str]:
    """The types that a case allows. If "number" is among them, so is "integer"."""
    types = set(TYPES)
    for names in (_names(part["type"]) for part in parts if "type" in part):
        types &= {*names, "integer"} if "number" in names else set(names)
    return types


def each(parts: Parts, keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def count_range(parts: Parts, of: str) -> tuple[int, int | None]:
    return max(each(parts, f"min{of}"), default=0), min(each(parts, f"max{of}"), default=None)


def _tags(parts: Parts) -> dict[str | None, list[Any]]:
    """The scalars that a case lists for its value, under None, and for each key that its value must have."""
    places: list[tuple[str | None, Any]] = [(None, part) for part in parts]
    if types_of(parts) == {"object"}:
        required = {key for keys in each(parts, "required") for key in keys}
        places += [
            place for own in each(parts, "properties") for place in own.items() if place[0] in required
        ]
    tags = {}
    for key, schema in places:
        values = isinstance(schema, dict) and ([schema["const"]] if "const" in schema else schema.get("enum"))
        if isinstance(values, list) and not any(isinstance(value, dict | list) for value in values):
            tags[key] = values
    return tags


def _names(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types


def _has_format(regex: str, value: object) -> bool:
    return not isinstance(value, str) or bool(re.fullmatch(regex, value))


def _decimal_as_number(choices: list[Schema]) -> list[Schema]:
    """pydantic may give a Decimal as a number or a string, whose look-aheads alone say how many digits."""
    match choices:
        case [dict(number), {"pattern": str(pattern)}, *rest] if pattern.startswith(PYDANTIC_DECIMAL):
            whole, places = (re.search(start + r"\\d\{0,(\d+)\}", pattern) for start in (r"\(\?:", r"\.\??"))
            shapes: Parts = []
            for count in [int(places[1])] if places else range(int(whole[1]) + 1) if whole else []:
                bound = 10 ** (int(whole[1]) - (0 if places else count)) if whole else 10**20
                step = float(f"1e-{count}")
                shapes.append({"multipleOf": step, "exclusiveMinimum": -bound, "exclusiveMaximum": bound})
            return [{"allOf": [number], "anyOf": shapes or [True]}, *rest]
    return choices
