"""Tells whether a pool holds entries under the keys of the first release, which must still hit.

Nothing writes such keys any more, and most pools hold none. No index names them, so the store is
searched in the background. A key space that has no entry gets a label which says so. From then on
no lookup asks for its keys, and no later start searches for them.
"""

import logging
import threading
from collections.abc import Sequence

from hpu_attn.pool.keys import KeySpace, space_in
from hpu_attn.pool.labels import label_of, read_label
from hpu_attn.pool.store import Store, StoreError

logger = logging.getLogger(__name__)
_SECONDS_BETWEEN_SEARCHES = 3600  # The last of the entries may have been evicted meanwhile.
_SECONDS_TO_STOP = 1  # A read from a hung file system cannot be interrupted.


class EarlierSpaces:
    """The key spaces in which the first release saved one model."""

    def __init__(self, store: Store, spaces: Sequence[KeySpace], model_name: str) -> None:
        self._store = store
        self._spaces = spaces
        self._model_name = model_name
        self._closed = threading.Event()
        self._searcher = threading.Thread(target=self._keep_searching, name="kv-pool", daemon=True)
        self.to_ask = self._not_labelled_as_empty() if spaces else []

    def start(self) -> None:
        """Search in the background, for as long as any of the spaces may hold an entry."""
        if self.to_ask:
            self._searcher.start()

    def labels(self) -> dict[str, bytes]:
        return {
            space.name: label_of(space, self._model_name, is_empty=space not in self.to_ask)
            for space in self._spaces
        }

    def search(self) -> None:
        """Walk the store until each space has shown an entry, and drop those that show none."""
        unseen = {space.name for space in self.to_ask}
        for key in self._store.entry_keys():
            unseen.discard(space_in(key) or "")
            if not unseen or self._closed.is_set():
                return
        self.to_ask = [space for space in self.to_ask if space.name not in unseen]
        self._store.label(self.labels())

    def close(self) -> None:
        self._closed.set()
        if self._searcher.is_alive():
            self._searcher.join(_SECONDS_TO_STOP)

    def _not_labelled_as_empty(self) -> list[KeySpace]:
        try:
            stored = self._store.labels()
        except StoreError as error:  # As for a Redis user without HGETALL. The search then tells.
            logger.debug("The KV pool's labels cannot be read: %s", error)
            stored = {}
        spaces = []
        for space in self._spaces:
            label = read_label(stored.get(space.name, b""))
            if not (label and label.is_empty):
                spaces.append(space)
        return spaces

    def _keep_searching(self) -> None:
        while self.to_ask:
            try:
                self.search()
            except Exception as error:  # The death of any thread would end the engine.
                logger.debug("The search of the KV pool has failed: %r", error)
            if self.to_ask and self._closed.wait(_SECONDS_BETWEEN_SEARCHES):
                return
