"""Stand-ins for what could not be translated."""

from typing import Any, NoReturn


class Untranslated:
    """Stands for code that has no translation. It raises when it is used, so the rest of its file works."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{self._what} was not translated to JAX")

    __call__ = __getitem__ = __iter__ = __bool__ = __enter__ = __exit__ = __instancecheck__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (type("Untranslated", (), {"__new__": self._refuse}),)

    def decorator(self, function: Any) -> Any:
        return lambda *args, **kwargs: self._refuse()


class LeftOut(Untranslated):
    """A part of a library that no example reached. Nothing is an instance of it, and it may stand in annotations."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name}, which no example reached,")

    def __instancecheck__(self, instance: Any) -> bool:  # type: ignore[override]
        return False

    __subclasscheck__ = __instancecheck__

    def __or__(self, other: Any) -> Any:
        return other

    __ror__ = __or__
