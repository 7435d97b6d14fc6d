"""A dry run of a checkpoint's pickle, in a worker. It imports nothing that the pickle names."""

import codecs
import pickle
import zipfile
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import Counter, OrderedDict
from pathlib import Path
from typing import IO, Any, Literal

Kind = Literal["object", "mapping", "sequence"]

# torch builds these for real, at any size that the file asks for. So does the dry run, to try them.
_BUILT = {
    "builtins.bytearray": bytearray,
    "builtins.set": set,
    "collections.Counter": Counter,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": codecs.encode,
}
_PICKLES_OF_THE_OLD_FORMAT = 4  # a magic number, a version, the system and the content


def survey(path: Path, is_archive: bool) -> dict[str, Kind]:
    """Each class or function that the pickle names, and how it fills what they return."""
    kinds: dict[str, Kind] = {}
    if is_archive:
        with zipfile.ZipFile(path) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            _DryRun(archive.open(f"{folder}/data.pkl"), kinds).load()
    else:
        with path.open("rb") as file:
            for _ in range(_PICKLES_OF_THE_OLD_FORMAT):
                _DryRun(file, kinds).load()
    return kinds


class _DryRun(pickle.Unpickler):
    def __init__(self, file: IO[bytes], kinds: dict[str, Kind]) -> None:
        super().__init__(file, encoding="latin-1")
        self._kinds = kinds

    def persistent_load(self, _: object) -> None:
        """A tensor's storage is not read."""

    def find_class(self, module: str, name: str) -> Any:
        # torch writes the names of Python 2, and reads them as those of Python 3.
        today = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        spellings, kinds = (f"{module}.{name}", ".".join(today)), self._kinds
        if spellings[1] in _BUILT:
            return _BUILT[spellings[1]]
        for spelling in spellings:
            kinds.setdefault(spelling, "object")

        class Recorder:
            def __init__(self, *_: object) -> None:
                pass

            def __setstate__(self, _: object) -> None:
                pass

            def __setitem__(self, key: object, _: object) -> None:
                hash(key)  # of tuples that share their parts, this may never end
                kinds.update(dict.fromkeys(spellings, "mapping"))

            def extend(self, _: object) -> None:
                kinds.update(dict.fromkeys(spellings, "sequence"))

        return Recorder
