"""Checks the `inputs` of /forward, in the forms that each task takes."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import PlainValidator
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

# TAPAS's tokenizer is written in Python, and looks for numbers and dates in every cell, for each query.
MAX_TABLE_CELLS = 4096
MAX_TABLE_CHARACTERS = 50_000  # with its queries
MAX_QUERIES = 32  # of one table, which share a forward pass


class TextPair(TypedDict, total=False):
    text: str
    text_pair: str


class Turn(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str


class TableQuery(TypedDict):
    table: dict[str, list[str]] | list[dict[str, str]]
    query: str | list[str]


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_list_of(is_item: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, list) and all(map(is_item, value))


def _has_texts(value: Any, *keys: str) -> bool:
    return isinstance(value, dict) and value.keys() == set(keys) and all(map(_is_text, value.values()))


def _is_text_or_pair(value: Any) -> bool:
    return _is_text(value) or _has_texts(value, "text") or _has_texts(value, "text", "text_pair")


def _is_turn(value: Any) -> bool:
    return (
        type(value) is dict
        and len(value) == 2
        and type(value.get("content")) is str
        and value.get("role") in ("system", "user", "assistant")
    )


def _is_chat(value: Any) -> bool:
    return bool(value) and _is_list_of(_is_turn, value)


def _is_words(value: Any) -> bool:
    return bool(value) and _is_list_of(_is_text, value)


def _is_table_query(value: Any) -> bool:
    if not isinstance(value, dict) or value.keys() != {"table", "query"}:
        return False
    columns = _columns(value["table"])
    queries = [value["query"]] if _is_text(value["query"]) else value["query"]
    if not _is_words(queries) or not all(queries):
        raise ValueError("should have as query a non-empty text, or a list of them")
    cells = [cell for column in columns.values() for cell in column]
    for what, count, limit in (
        ("cells in a table", len(cells), MAX_TABLE_CELLS),
        ("queries for a table", len(queries), MAX_QUERIES),
        (
            "characters in a table and its queries",
            sum(map(len, [*columns, *cells, *queries])),
            MAX_TABLE_CHARACTERS,
        ),
    ):
        if count > limit:
            raise ValueError(f"should have at most {limit} {what}, and not {count}")
    return True


def _columns(table: Any) -> dict[str, list[str]]:
    if isinstance(table, list) and table and isinstance(table[0], dict):
        names = table[0]
        if all(_has_texts(row, *names) for row in table):
            table = {name: [row[name] for row in table] for name in names}
    has_columns = isinstance(table, dict) and all(map(_is_words, table.values()))
    if not has_columns or len(set(map(len, table.values()))) != 1:
        raise ValueError(
            "should have as table an object of equally long columns, or a list of rows with the same keys. "
            "It must have a cell, and every cell must be a text"
        )
    return dict(table)


def inputs_of(task: str) -> Any:
    """Returns the type of a task's `inputs`: one input or a list, or something empty."""
    forms, schema, words = _FORMS.get(task, ((_is_text,), str | list[str], "a text or a list of texts"))

    def check(value: Any) -> Any:
        if value in ("", {}) or any(is_one(value) or _is_list_of(is_one, value) for is_one in forms):
            return value
        raise ValueError(f"should be {words} for the task {task}")

    return Annotated[Any, PlainValidator(check, json_schema_input_type=schema)]


_FORMS: dict[str, tuple[tuple[Callable[[Any], bool], ...], Any, str]] = {
    "text-generation": (
        (_is_text, _is_chat),
        str | list[str] | list[Turn] | list[list[Turn]],
        'a text, a chat of {"role", "content"} messages by system, user and assistant, or a list of either',
    ),
    "text-classification": (
        (_is_text_or_pair,),
        str | TextPair | list[str | TextPair],
        'a text, a {"text", "text_pair"} object, or a list of those',
    ),
    "token-classification": (
        (_is_text, _is_words),
        str | list[str] | list[list[str]],
        "a text, a list of texts, or lists of words",
    ),
    "table-question-answering": (
        (_is_table_query,),
        TableQuery | list[TableQuery],
        'a {"table", "query"} object, or a list of those',
    ),
}
