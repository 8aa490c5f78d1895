"""An attack's identity: every setting of every part, and the code of the parts that are not built in."""

from dataclasses import fields, is_dataclass
from typing import Any

from spillover.core.attack import Attack
from spillover.core.code_digest import code_digest
from spillover.store.records import AttackEntry


def describe(attack: Attack) -> AttackEntry:
    parts: list[object] = []
    entry: AttackEntry = _describe(attack, parts) | {"step_size": attack.resolved_step_size}
    code = code_digest(parts, with_values=True)
    return entry | {"code": code} if code else entry


def _describe(value: Any, parts: list[object]) -> Any:
    if isinstance(value, tuple | list):
        return [_describe(item, parts) for item in value]
    if isinstance(value, dict):
        return {key: _describe(item, parts) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    parts.append(value)
    if is_dataclass(value):
        shown = (field.name for field in fields(value) if field.repr)
        return {
            "part": type(value).__name__,
            **{name: _describe(getattr(value, name), parts) for name in shown},
        }
    return getattr(value, "__qualname__", type(value).__qualname__)
