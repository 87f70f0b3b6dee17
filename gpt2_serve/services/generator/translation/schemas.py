"""Translates a JSON schema. Its structure is written here, and llguidance reads each string's patterns.

The grammar allows only valid values, though not all of them: it fixes the white space and the order of keys,
and invents no key unless the schema asks for some.
"""

import json
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from gpt2_serve.services.generator.translation.cases import (
    UNSUPPORTED,
    Cases,
    Parts,
    Schema,
    count_range,
    each,
    types_of,
)
from gpt2_serve.services.generator.translation.formats import FORMATS, PARTLY, URL
from gpt2_serve.services.generator.translation.rules import (
    NOTHING,
    Rules,
    can_match,
    other_than,
    portable,
    repeated,
)

COMMA, COLON = '", "', '": "'
LEXEME = re.compile(r'"(?:\\.|[^"\\])*"|[,:] |[\[\]{}]|[^,\]}]+')
FEW_INTEGERS = 100  # a range of so many is as good as a list
FEW_CASES = 100  # of more, the constants share a terminal, as the parser takes only 2,000 at one place
PROOF_DEPTH = 3  # how deep in objects to look for the key that tells two choices apart

DIGITS = 20  # on each side of the point, unless a bound needs more. Without a limit a float overflows
EXACT_DIGITS = 15  # that a float keeps
TOLERATED_DIGITS = 6  # before the point. With more, pydantic may find that a float is no multiple of 0.01


def lark_of_schema(schema: Any) -> str:
    if not isinstance(schema, dict) or "x-guidance" in schema:
        raise ValueError("a schema must be a JSON object, with no x-guidance")
    json.dumps(schema, allow_nan=False)
    return _SchemaTranslator(schema).lark()


class _SchemaTranslator:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root, self._cases, self._rules = root, Cases(root), Rules()
        self._names: dict[str, str] = {}
        self._unwritten: list[tuple[str, Parts]] = []

    def lark(self) -> str:
        start = self._value([self._root])
        while self._unwritten:
            name, parts = self._unwritten.pop()
            self._rules.extend(name, self._case(parts))
        return self._rules.lark(start)

    def _value(self, schemas: list[Schema]) -> str:
        """The rule for a value that is valid under all of the schemas."""
        names, cases = [], self._cases.of(schemas)
        if len(cases) > FEW_CASES:
            listed = [self._cases.listed(case) for case in cases]
            cases = [case for case, values in zip(cases, listed, strict=True) if values is None]
            cases.append([{"enum": [value for values in listed for value in values or []]}])
        for case in cases:
            parts = {json.dumps(part): part for part in case}  # without repeats, a recursion comes round
            if (key := "".join(parts)) not in self._names:
                self._names[key] = self._rules.rule()
                self._unwritten.append((self._names[key], list(parts.values())))
            names.append(self._names[key])
        return names[0] if len(names) == 1 else self._rules.rule(names)

    def _case(self, parts: Parts) -> Iterator[str]:
        if (values := self._cases.listed(parts)) is not None:
            yield from self._literals(values)
            return
        if keyword := next((keyword for keyword in UNSUPPORTED if each(parts, keyword)), None):
            raise ValueError(f"the keyword {keyword} cannot be enforced")
        types = types_of(parts)
        if not all(self._never_fits(parts, [other], PROOF_DEPTH) for other in each(parts, "not")):
            raise ValueError(
                "a value may fit two choices of a oneOf, or the schema of a not. Use anyOf, or tell them "
                "apart by type or by a required key with a const"
            )
        constants = ((None, "null"), (True, "boolean"), (False, "boolean"))
        yield from self._literals([value for value, kind in constants if kind in types])
        if "integer" in types:
            yield from numbers(self._rules, parts, whole="number" not in types)
        if "string" in types:
            yield from self._rules.scalar(_string(parts))
        if "array" in types:
            yield f'"[" {self._items(parts)} "]"'
        if "object" in types:
            yield f'"{{" {self._members(parts)} "}}"'

    def _literals(self, values: list[Any]) -> Iterator[str]:
        """Splits arrays and objects as any other value is split, since the lexer takes the longest match."""
        split = [LEXEME.findall(json.dumps(value, ensure_ascii=False)) for value in values]
        if scalars := [lexemes[0] for lexemes in split if len(lexemes) == 1]:
            yield self._rules.literal(*scalars)
        yield from (" ".join(map(self._rules.literal, lexemes)) for lexemes in split if len(lexemes) > 1)

    def _items(self, parts: Parts) -> str:
        least, most = count_range(parts, "Items")
        prefix = max(map(len, each(parts, "prefixItems")), default=0)
        schemas = [[_item_schema(part, index) for part in parts] for index in range(prefix + 1)]
        if any(each(parts, "uniqueItems")) and (most is None or most > 1):
            if prefix or (values := self._few(schemas[0])) is None:
                raise ValueError(
                    "uniqueItems needs items from an enum or a short range of integers. For any other set, "
                    "leave it out, and drop the repeats afterwards"
                )
            items = [(self._rules.rule(self._literals([value])), False) for value in values]
            return self._sequence(items, self._rules.rule(), least, most)
        # Each rule is the rest of the array, from the last to the first.
        rest = self._sequence([], self._value(schemas[prefix]), least, most, before=prefix)
        for index in reversed(range(prefix)):
            more = [f"{COMMA if index else ''} {self._value(schemas[index])} {rest}"]
            rest = self._rules.rule(more if index < least else [*more, NOTHING])
        return rest

    def _members(self, parts: Parts) -> str:
        least, most = count_range(parts, "Properties")
        required, names = _required(parts), each(parts, "propertyNames")
        keys, further = _listed_keys(parts), []
        if _is_open(parts):
            if names and (few := self._few([{"type": "string"}, *names])) is not None:
                keys = list(dict.fromkeys(keys + few))
            else:
                further = list(self._further_members(parts, keys))
        if further and least > len(required) + 1:
            raise ValueError(
                "minProperties could be met by repeating a key. List the keys in properties and required"
            )
        members = []
        for key in keys:
            name = self._rules.rule(self._literals([key] if self._cases.is_valid(key, names) else []))
            members.append((f"{name} {COLON} {self._value(_key_schemas(parts, key))}", key in required))
        return self._sequence(members, self._rules.rule(further), least, most)

    def _further_members(self, parts: Parts, listed: list[str]) -> Iterator[str]:
        """Members whose keys the model invents. If the schema has patterns for keys, each matches one."""
        patterns = dict.fromkeys(pattern for found in each(parts, "patternProperties") for pattern in found)
        for pattern in patterns or [None]:
            schemas = []
            for part in parts:
                own = part.get("patternProperties", {})
                schemas += [schema for other, schema in own.items() if _may_overlap(pattern, other)]
                schemas += [] if pattern in own else [part.get("additionalProperties", True)]
            for case in self._cases.of([{"type": "string"}, *each(parts, "propertyNames")]):
                if "string" not in types_of(case):
                    continue
                if any(each(case, keyword) for keyword in ["not", "const", "enum", *UNSUPPORTED]):
                    raise ValueError("propertyNames needs just an enum, or lengths, a pattern and a format")
                string = _string(case + ([{"pattern": pattern}] if pattern else []))
                string["allOf"] += [{"pattern": other_than(listed)}] if listed else []
                yield from (f"{key} {COLON} {self._value(schemas)}" for key in self._rules.scalar(string))

    def _sequence(
        self, listed: list[tuple[str, bool]], further: str, least: int, most: int | None, before: int = 0
    ) -> str:
        """The required ones of `listed` and any others, in order, and then `further` any number of times."""
        rules = self._rules

        def ending(count: int) -> list[str]:
            if most is not None and max(count, least) > most:
                return []
            if count:
                return repeated(
                    f"{COMMA} {further}", max(least - count, 0), None if most is None else most - count
                )
            some = f"{further} {rules.rule(ending(1))}"
            return [some] if least else [some, NOTHING]

        # A rule for each place and each count so far. Counts from `enough` on are all alike.
        enough = max(least, 1) if most is None else most + 1
        rests = [rules.rule(ending(before + count)) for count in range(min(enough, len(listed)) + 1)]
        for place, (item, is_required) in reversed(list(enumerate(listed))):
            rests = [
                rules.rule(
                    [f"{COMMA if count else ''} {item} {rests[min(count + 1, enough)]}"]
                    + ([] if is_required else [rests[count]])
                )
                for count in range(min(enough, place) + 1)
            ]
        return rests[0]

    def _few(self, schemas: list[Schema]) -> list[Any] | None:
        """The different values that are valid, if they are few enough to list."""
        found: list[Any] = []
        for parts in self._cases.of(schemas):
            if (values := self._cases.listed(parts)) is None:
                types, low, high = types_of(parts), limit(parts, -1, True), limit(parts, 1, True)
                values = [None, True, False]
                if "integer" in types and low is not None and high is not None and high - low <= FEW_INTEGERS:
                    values += range(int(low), int(high) + 1)
                    types.remove("integer")
                if types - {"null", "boolean"}:
                    return None
                values = [value for value in values if self._cases.is_valid(value, parts)]
            for value in values:  # Python alone would take true for 1
                if value not in found or not self._cases.is_valid(value, [{"enum": found}]):
                    found.append(value)
        return found

    def _never_fits(self, parts: Parts, others: list[Schema], depth: int) -> bool:
        """Whether it is plain that no value written for a case is valid under all of the other schemas."""
        if (values := self._cases.listed(parts)) is not None:
            return not any(self._cases.is_valid(value, others) for value in values)
        for other in self._cases.of(others):
            if (values := self._cases.listed(other)) is not None:
                plain = [{key: part[key] for key in part if key not in ("not", "format")} for part in parts]
                if any(self._cases.is_valid(value, plain) for value in values):
                    return False
            elif not all(
                self._differ(kind, parts, other, depth) for kind in types_of(parts) & types_of(other)
            ):
                return False
        return True

    def _differ(self, kind: str, parts: Parts, other: Parts, depth: int) -> bool:
        if kind in ("integer", "number"):
            low, high = (limit(parts + other, sign, kind == "integer") for sign in (-1, 1))
            return low is not None and high is not None and low > high
        if kind in ("string", "array"):
            least, most = count_range(parts + other, "Length" if kind == "string" else "Items")
            return most is not None and least > most
        if kind != "object" or not depth:
            return False
        listed = _listed_keys(parts)
        if not _is_open(parts) and any(key not in listed for key in _required(other)):
            return True
        return any(
            all(
                self._never_fits(case, _key_schemas(other, key), depth - 1)
                for case in self._cases.of(_key_schemas(parts, key))
            )
            for key in _required(parts + other)
        )


def _string(parts: Parts) -> dict[str, Any]:
    """The schema of a case's strings, in terms that llguidance gets right."""
    patterns = [portable(pattern) for pattern in each(parts, "pattern")]
    formats = FORMATS | PARTLY | ({} if patterns else {"uri": URL})  # pydantic's HttpUrl is a "uri" too
    patterns += [f"^({formats[name]})$" for name in each(parts, "format") if name in formats]
    least, most = count_range(parts, "Length")
    lengths = {"minLength": least} | ({} if most is None else {"maxLength": most})
    return {"type": "string", "allOf": [{"pattern": pattern} for pattern in patterns] or [{}]} | lengths


def _item_schema(part: dict[str, Any], index: int) -> Any:
    prefix = part.get("prefixItems", [])
    return prefix[index] if index < len(prefix) else part.get("items", True)


def _required(parts: Parts) -> list[str]:
    return list(dict.fromkeys(key for keys in each(parts, "required") for key in keys))


def _listed_keys(parts: Parts) -> list[str]:
    return list(dict.fromkeys([key for keys in each(parts, "properties") for key in keys] + _required(parts)))


def _is_open(parts: Parts) -> bool:
    """Whether an object gets keys that its schema does not list. GPT-2 would invent them without end."""
    if any(each(parts, "patternProperties")):
        return True
    if further := each(parts, "additionalProperties"):
        return False not in further
    return not any(each(parts, "properties")) or count_range(parts, "Properties")[0] > len(
        _listed_keys(parts)
    )


def _key_schemas(parts: Parts, key: str) -> list[Schema]:
    schemas = []
    for part in parts:
        own = [
            schema for pattern, schema in part.get("patternProperties", {}).items() if re.search(pattern, key)
        ]
        own += [part["properties"][key]] if key in part.get("properties", {}) else []
        schemas += own or [part.get("additionalProperties", True)]
    return schemas


def _may_overlap(pattern: str | None, other: str) -> bool:
    both = [{"pattern": portable(pattern or "")}, {"pattern": portable(other, wide=True)}]
    return pattern == other or can_match(json.dumps({"type": "string", "allOf": both}))


def numbers(rules: Rules, parts: Parts, whole: bool) -> list[str]:
    """The alternatives for a valid number. llguidance rounds bounds to floats, so ranges are written here."""
    steps = [Fraction(str(part["multipleOf"])) for part in parts if "multipleOf" in part]
    if any(step <= 0 for step in steps):
        raise ValueError("multipleOf must be above 0")
    low, high = limit(parts, -1, whole), limit(parts, 1, whole)
    bounds = [bound for bound in (low, high) if bound is not None]
    if whole:
        steps.append(Fraction(1))
    if steps:
        step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
    else:  # 5e-324, the float above an exclusive 0, needs no further places
        step = Fraction(1, 10 ** max([DIGITS, *(_places(bound) for bound in bounds if abs(bound) > 1e-300)]))
    places = _places(step)
    is_plain = step * 10**places == 1
    needed = [len(str(int(bound))) + 1 for bound in bounds]
    digits = max([DIGITS, *needed])
    if steps and (places or not is_plain):  # validators divide floats
        most = EXACT_DIGITS - places
        digits = min(most, max([TOLERATED_DIGITS, *needed]) if step.denominator % 5 == 0 else most)
        if (low or 0) >= 10**most or (high or 0) <= -(10**most):
            raise ValueError(f"a number with multipleOf can have at most {EXACT_DIGITS} digits")
    largest = Fraction(10) ** (digits if whole else min(digits, 308)) - step
    first = math.ceil((-largest if low is None else max(low, -largest)) / step)
    last = math.floor((largest if high is None else min(high, largest)) / step)
    if first > last:
        return []
    if not is_plain:
        kind = "number" if places else "integer"
        found = {"minimum": first * step, "maximum": last * step, "multipleOf": step}
        return rules.scalar({"type": kind} | {keyword: float(value) for keyword, value in found.items()})
    options = [f"-({'|'.join(_decimals(max(-last, 1), -first, places))})"] if first < 0 else []
    options += _decimals(max(first, 0), last, places) if last >= 0 else []
    exponent = "" if bounds or steps else "([eE][+-]?[0-9]{1,2})?"
    return [rules.terminal(f"/({'|'.join(options)}){exponent}/")]


def limit(parts: Parts, sign: int, whole: bool) -> Fraction | None:
    """The greatest valid number, or with a sign of -1 the least. It is still valid when read as a float."""
    inclusive, exclusive = ("maximum", "exclusiveMaximum") if sign > 0 else ("minimum", "exclusiveMinimum")
    limits = []
    for part in parts:
        for bound, excluded in ((part.get(inclusive), False), (part.get(exclusive), True)):
            if bound is None:
                continue
            bound *= sign
            if whole:  # validators differ on whether 1e23 is the float or the decimal
                exact = min(Fraction(bound), Fraction(str(bound)))
                limits.append(Fraction(math.ceil(exact) - 1 if excluded else math.floor(exact)))
                continue
            near = float(max(min(bound, 1e308), -1e308))
            if near > bound or (excluded and near == bound):
                near = math.nextafter(near, -math.inf)
            shortest = Fraction(str(near))
            limits.append(shortest if abs(near) < 2**53 else min(shortest, Fraction(near)))
    return sign * min(limits) if limits else None


def _places(number: Fraction) -> int:
    return next(places for places in range(400) if 10**places % number.denominator == 0)


def _decimals(first: int, last: int, places: int) -> Iterator[str]:
    """Regexes for the numbers from `first` to `last`, which count units of the last place."""
    while first <= last:
        low = str(first).zfill(places + 1)
        high = min(last, 10 ** len(low) - 1)
        yield from _digits(low, str(high).zfill(len(low)), len(low) - places)
        first = high + 1


def _digits(low: str, high: str, before: int) -> Iterator[str]:
    """Regexes for the digits from `low` to `high`, with `before` before the point. Final zeros may go."""
    point = r"\." if before == 0 else ""
    if before <= 0 and not low.strip("0"):
        yield ""
    if not low:
        return
    if not low.strip("0") and not high.strip("9"):
        if before <= 0:
            yield f"{point}[0-9]{{1,{len(low)}}}"
        else:
            yield f"[0-9]{{{before}}}" + (rf"(\.[0-9]{{1,{len(low) - before}}})?" if low[before:] else "")
        return
    zeros, nines = "0" * (len(low) - 1), "9" * (len(low) - 1)
    rests: dict[tuple[str, str], str] = {}
    for digit in map(str, range(int(low[0]), int(high[0]) + 1)):
        rest = low[1:] if digit == low[0] else zeros, high[1:] if digit == high[0] else nines
        rests[rest] = rests.get(rest, "") + digit
    for (least, most), digits in rests.items():
        yield from (f"{point}[{digits}]{rest}" for rest in _digits(least, most, before - 1))
