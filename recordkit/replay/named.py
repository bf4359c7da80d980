"""Functions that the user names on the command line, as ``module:name``."""

from __future__ import annotations

import os
import pkgutil
import sys
from dataclasses import dataclass

from recordkit.errors import InputError, ReplayError


@dataclass(frozen=True)
class Named:
    """A function given as ``module:name``, which is imported only when it is called.

    So only the process that draws imports it. The module is looked for in ``folder`` first.
    ``index`` picks one of a pair of functions.
    """

    text: str
    folder: str
    index: int | None = None

    @classmethod
    def of(cls, option: str, text: str, index: int | None = None) -> Named:
        module, _, name = text.partition(":")
        if not (name.isidentifier() and all(map(str.isidentifier, module.split(".")))):
            raise InputError(
                f"Write {option} as module:name, such as train:make_env, got {text!r}."
            )
        return cls(text, os.getcwd(), index)

    def __call__(self, *arguments: object) -> object:
        if self.folder not in sys.path:
            sys.path.insert(0, self.folder)
        try:
            imported = pkgutil.resolve_name(self.text)
        except (ImportError, AttributeError) as error:
            raise ReplayError(f"{self.text} cannot be imported: {error}.") from error
        return (imported if self.index is None else imported[self.index])(*arguments)
